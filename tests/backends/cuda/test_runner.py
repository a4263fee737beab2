"""The CUDA runners in the real sampler. Without a GPU, kernels are interpreted and graphs are recordings."""

import dataclasses
import sys
from unittest import mock

import nogpu
import numpy as np
import pytest
import rounding
import tiny
import torch

pytest.importorskip("triton")

from rollwise.backends import choice
from rollwise.backends.cuda import backend as cuda
from rollwise.backends.cuda import decode, draws, graphs
from rollwise.backends.cuda.kernels import sampling
from rollwise.backends.kv_cache import PAGE
from rollwise.backends.stock.linears import DecodeModel
from rollwise.errors import RollwiseError
from rollwise.inference.request import Edge, Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Finish, Segment


@pytest.fixture
def load(tmp_path):
    """One layer, since each costs the interpreter its time. The policy has the plain kernels."""

    def policy(family="qwen3", pages=64, rank=0, layers=1, **changes):
        sizes = {"num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
        folder = tiny.save_model(family, tmp_path / family, **sizes | changes)
        engine = EngineSettings(device=nogpu.DEVICE.type, dtype="float32", kernels="torch", max_rows=4)
        policy = load_policy(folder, engine, LoraSettings(rank=rank))
        cache_gb = pages * PAGE * policy.backend.layers.bytes_per_token(policy.dtype) / 2**30
        policy.settings = engine.model_copy(update={"cache_gb": cache_gb})
        shake(policy)  # norms begin as ones, and biases and adapters as zeros
        return policy

    return policy


def on(policy, name, **changes):
    return dataclasses.replace(policy, backend=cuda.Cuda(policy.backend.layers, name), **changes)


@torch.no_grad()
def shake(policy):
    for weight in policy.trainable().values():
        weight += 0.1 * torch.randn(weight.shape).to(weight.device)


def sample(policy, requests, lengths=(30,), truncation=None):
    """Each request for each prompt; an edge gets one child. Returns the segments by their keys, and the ledger."""
    roots = [Segment(tiny.random_tokens(np.random.default_rng(30), n), key=n) for n in lengths]  # they begin alike
    sampler = sampler_for(policy, truncation or Truncation(), Ledger())
    with sampler.session():
        pending = {sampler.submit(root, request): request for root in roots for request in requests}
        while pending:
            for segment in sampler.step():
                request = pending.pop(segment)
                if segment.finish is Finish.EDGE:
                    request = dataclasses.replace(request, edge=None)
                    pending[sampler.submit(segment, request)] = request
        cache = sampler._runner.cache
        assert cache.available == cache.capacity
    return {s.key: s for root in roots for s in root.walk() if s.author is Author.POLICY}, sampler.ledger


def assert_samples_as_plain(policy, *given, **named):
    found, ledger = sample(policy, *given, **named)
    expected, plain = sample(on(policy, "torch"), *given, **named)
    assert found.keys() == expected.keys() and ledger["tokens/generated"] == plain["tokens/generated"]
    for key, segment in found.items():
        assert (segment.tokens.tolist(), segment.finish) == (expected[key].tokens.tolist(), expected[key].finish)
        assert segment.logprobs == pytest.approx(expected[key].logprobs, abs=1e-3)
        assert segment.entropy == pytest.approx(expected[key].entropy, abs=1e-2)
    return list(found.values()), ledger


SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "layers": 2}
HYBRID = {"layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        ("triton", "llama", {"rank": 2}),
        ("triton", "qwen2", {}),
        ("triton", "qwen3", SLIDING),
        ("captured", "gemma2", {"layers": 2}),
        ("paged", "phi", {"head_dim": 16}),
        ("paged", "gpt_oss", {}),
        ("captured", "qwen3_5_text", {**HYBRID, "rank": 2}),
        ("captured", "lfm2", {"layers": 2}),
        ("paged", "granitemoehybrid", {"layers": 2, "mamba_n_heads": 2, "mamba_n_groups": 1}),
    ],
)
def test_each_runner_draws_the_plain_runners_tokens(load, name, family, changes):
    policy = on(load(family, **changes), name)
    with nogpu.graphs():
        assert_samples_as_plain(policy, [Request(0.8, 3), Request(0, 2)])


def test_answers_end_and_fork_within_a_burst(load):
    policy = on(load(), "paged", stop_ids=frozenset())
    long = Request(1, 19)
    _, second = sample(on(policy, "torch"), [long] * 2)[0].values()
    forked = Request(1, 8, edge=Edge(texts=(policy.tokenizer.decode(second.tokens[2:4]),)))
    segments, ledger = assert_samples_as_plain(policy, [long, forked, Request(1, 5, edge=Edge(2))])
    assert [len(s.tokens) for s in segments] == [19, 4, 4, 2, 3]
    assert ledger["tokens/prefilled"] == 29  # the forks found their parents in the cache, without what was dropped


def test_a_full_cache_shortens_a_burst_and_then_evicts(load, monkeypatch):
    monkeypatch.setattr("rollwise.backends.cuda.runner.PagedRunner.stride", 20)
    policy = on(load(pages=3), "paged", stop_ids=frozenset())
    segments, ledger = assert_samples_as_plain(policy, [Request(1, PAGE + 2)] * 2, lengths=(3,))
    assert ledger["evictions"] and [len(s.tokens) for s in segments] == [PAGE + 2] * 2


def test_answers_that_agree_share_a_row_and_part_within_a_burst(load):
    policy = on(load(), "paged", stop_ids=frozenset())
    segments, ledger = assert_samples_as_plain(policy, [Request(0.1, 9)] * 4 + [Request(0, 9)] * 2)
    assert len({tuple(s.tokens) for s in segments}) > 2
    assert ledger["tokens/decoded"] < ledger["tokens/generated"]


def test_a_state_that_ran_past_a_split_or_a_fork_is_computed_again(load):
    policy = on(load("qwen3_5_text", **HYBRID), "paged", stop_ids=frozenset())
    requests = [Request(0.1, 6)] * 3 + [Request(1, 5, edge=Edge(2))]
    _, ledger = assert_samples_as_plain(policy, requests)
    assert ledger["tokens/prefilled"] > 29


def test_prompts_share_the_pages_of_their_prefix(load):
    policy = on(load(), "paged")
    _, ledger = assert_samples_as_plain(policy, [Request(1, 2)] * 2, lengths=(100, 110))
    assert ledger["tokens/prefilled"] < 120


def test_truncation_and_scoring_at_another_temperature(load):
    policy = on(load(), "paged")
    requests = [Request(0, 2), *[Request(1.5, 2, scored_at=0.7)] * 2]
    assert_samples_as_plain(policy, requests, truncation=Truncation(top_k=9, top_p=0.8))
    assert_samples_as_plain(policy, [Request(0.6, 2)], truncation=Truncation(top_p=0.5))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_weights_are_an_error(load):
    policy = on(load(), "paged")
    policy.model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(RollwiseError, match="not finite"):
        sample(policy, [Request(1, 2)])


def test_graphs_outlast_the_cache_and_updates_but_not_a_weight_that_moves(load):
    policy = on(load("qwen2"), "triton")
    caches, use = [], decode.StepInputs.use

    def keep(inputs, cache):  # so that the next cache has other addresses
        caches.append(cache)
        use(inputs, cache)

    with nogpu.graphs() as captures, mock.patch.object(decode.StepInputs, "use", keep):
        for lengths in ((30,), (3, 40)):
            assert_samples_as_plain(policy, [Request(1, 2)], lengths)
            shake(policy)
        assert captures == [[4]]
        policy.model.model.norm.weight.data = policy.model.model.norm.weight.data * 2
        assert_samples_as_plain(policy, [Request(1, 1)])
        assert len(captures) == 2


def test_an_update_moves_none_of_the_copies_in_bfloat16(load):
    policy = dataclasses.replace(load("qwen2"), dtype=torch.bfloat16)
    twin = DecodeModel(policy)
    before = graphs.addresses(twin.model)
    twin.refresh()
    assert graphs.addresses(twin.model) == before
    assert twin.model.model.layers[0].self_attn.q_proj._cast_bias.data_ptr() in before


def test_batch_sizes_are_few_and_cover_all_rows():
    assert [graphs.batch_sizes(rows) for rows in (1, 8, 100)] == [[1], [8], [8, 16, 32, 64, 100]]
    assert graphs.batch_sizes(256) == [8, 16, 32, 64, 128, 256]


def chosen(policy, among=("triton", "captured", "paged")):
    """The start-up check, as on a GPU."""
    policy.settings = policy.settings.model_copy(update={"kernels": "auto"})
    backends = {name: on(policy, name).backend for name in (*among, "torch")}
    with mock.patch.object(choice, "available", lambda _: backends), nogpu.graphs():
        assert choice.choose_backend(policy, has_pictures=False) is None
    return policy.backend.name


def test_a_step_that_cannot_be_captured_runs_as_python(load, caplog):
    policy = load("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert chosen(policy) == "paged"
    assert caplog.text.count("synchronizing CUDA operation") == 2


def test_without_triton_the_plain_runner_samples(load, caplog, monkeypatch):
    policy = load()
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith((f"{sampling.__package__}.", decode.__name__))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(sys.modules[sampling.__package__], "attention")
    assert chosen(policy) == "torch"
    assert "import of triton halted" in caplog.text


def later_steps_misplaced():
    plan = decode.StepInputs.plan

    def changed(*given):
        places = plan(*given)
        places[1:, 0] -= 1
        return places

    return mock.patch.object(decode.StepInputs, "plan", changed)


def other_noise():
    draw = sampling.draw
    return mock.patch.object(
        draws, "draw", lambda logits, temperatures, seeds, places: draw(logits, temperatures, seeds + 1, places)
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: rounding.scaled(decode.PagedDecode, 0.9), "differ from the stock model's"),
        (later_steps_misplaced, "differ from the stock model's"),
        (other_noise, "other tokens than the CPU"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_plain_one(load, caplog, fault, cause):
    policy = load()
    with fault():
        assert chosen(policy, among=["paged"]) == "torch"
    assert "'paged' fail the start-up check" in caplog.text and cause in caplog.text
