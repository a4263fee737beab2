import json
import shutil

import numpy as np
import pytest
import scipy.stats
import tiny
import torch

from rollwise.backends.choice import available
from rollwise.backends.cpu import runners
from rollwise.backends.flat import Flat
from rollwise.backends.kv_cache import PAGE
from rollwise.backends.sampling import sample_tokens
from rollwise.backends.stock.linears import AdaptedLinear, decode_model
from rollwise.errors import RollwiseError
from rollwise.inference.request import Edge, Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.learner.learner import Learner
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Finish, Segment, Term

TINY_PAGE_GB = PAGE * 2 * 2 * 16 * 4 / 2**30  # two layers of two heads, keys and values of 8 floats each


def make_sampler(folder, truncation=None, stops=True, **engine):
    policy = load_policy(folder, EngineSettings(**{"device": "cpu"} | engine), LoraSettings())
    if not stops:
        policy.stop_ids = frozenset()
    return sampler_for(policy, truncation or Truncation(), Ledger())


def prompts(count=3):
    rng = np.random.default_rng(0)
    return [Segment(tiny.random_tokens(rng, length), key=length) for length in (1, 70, 9, 300, 33)[:count]]


def grow(sampler, roots, children=3, temperature=1.0, max_tokens=90, edge=None, observe=False):
    """Grow trees until every path has ended. With `observe`, an environment speaks at each fork."""
    request = Request(temperature, max_tokens, edge=Edge(edge))
    with sampler.session():
        pending = len([sampler.submit(root, request) for root in roots for _ in range(children)])
        while pending:
            for segment in sampler.step():
                pending -= 1
                if segment.finish is Finish.EDGE:
                    parent = Segment(segment.tokens[:5], segment, Author.ENVIRONMENT) if observe else segment
                    pending += len([sampler.submit(parent, request) for _ in range(2)])
    return [segment for root in roots for segment in root.walk() if segment.author is Author.POLICY]


def tokens_by_key(segments):
    return {segment.key: segment.tokens.tolist() for segment in segments}


def largest_gap(stock, segments):
    return max(float(np.abs(tiny.flat_logprobs(stock, s).detach().numpy() - s.logprobs).max()) for s in segments)


@pytest.mark.parametrize("temperature", [0.6, 1.4])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_equal_the_stock_models_at_any_temperature_and_depth(model_folder, family, temperature):
    sampler = make_sampler(model_folder(family))
    segments = grow(sampler, prompts(), 2, temperature, max_tokens=50, edge=19, observe=temperature > 1)
    assert max(segment.depth for segment in segments) >= 3
    assert largest_gap(tiny.stock_model(model_folder(family)), segments) < 1e-4


@pytest.mark.parametrize("name", ["native", "onednn", "torch"])
@pytest.mark.parametrize("family", tiny.TREE_FAMILIES)
def test_all_kernels_give_the_stock_models_logprobs(model_folder, monkeypatch, family, name):
    monkeypatch.setattr(runners, "SMALLEST", 0)
    sampler = make_sampler(model_folder(family), cache_gb=60 * TINY_PAGE_GB)
    if name not in available(sampler.policy):
        pytest.skip(f"this machine lacks {name}")
    sampler.policy.backend = available(sampler.policy)[name]
    segments = grow(sampler, prompts(4), 2, max_tokens=45, edge=33, observe=True)
    assert largest_gap(tiny.stock_model(model_folder(family)), segments) < 1e-4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_output_equals_generates(model_folder, family):
    stock = tiny.stock_model(model_folder(family))
    for segment in grow(make_sampler(model_folder(family)), prompts(4), 1, temperature=0, max_tokens=40):
        ids = torch.from_numpy(segment.parent.tokens).long()[None]
        expected = stock.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=40)
        assert segment.sequence().tolist() == expected[0].tolist()


@pytest.mark.parametrize("truncation", [Truncation(), Truncation(top_k=5), Truncation(top_p=0.7)])
def test_the_ratio_is_one_on_fresh_samples(model_folder, monkeypatch, truncation):
    monkeypatch.setattr(runners, "SMALLEST", 0)
    sampler = make_sampler(model_folder("qwen2"), truncation)
    learner = Learner(sampler.policy, LossSettings(), OptimSettings(), truncation, Ledger())
    for _ in range(3):  # the sampler must follow each update
        segments = grow(sampler, prompts(), temperature=0.7, max_tokens=12)
        learner.learn([[Term(segment, (-1) ** i, 1.0) for i, segment in enumerate(segments)]], lr=1e-2)
        assert learner.take_metrics()["sampling/sampling_logp_difference/mean"] < 1e-5
    assert sampler.policy.version == 3


def test_samples_depend_on_neither_order_nor_cache_size_nor_path(model_folder):
    def sample(roots, **engine):
        sampler = make_sampler(model_folder(), **engine)
        return tokens_by_key(grow(sampler, roots, edge=35)), sampler.ledger

    expected, roomy = sample(prompts(5))
    assert roomy["evictions"] == 0
    assert roomy["tokens/prefilled"] == sum(len(root.tokens) - 1 for root in prompts(5))  # forks cost nothing
    assert roomy["tokens/generated"] == sum(map(len, expected.values()))
    assert sample(prompts(5)[::-1], max_rows=4)[0] == expected
    assert sample(prompts(5), flat=True)[0] == expected
    for pages in (15, 24):
        found, cramped = sample(prompts(5), cache_gb=pages * TINY_PAGE_GB)
        assert found == expected
        assert cramped["evictions"] > 0 and cramped["tokens/prefilled"] > roomy["tokens/prefilled"]


def test_a_group_larger_than_the_cache_is_sampled_in_turns(model_folder):
    sampler = make_sampler(model_folder("mistral"), stops=False, cache_gb=10 * TINY_PAGE_GB)
    segments = grow(sampler, prompts(2)[1:], children=12, max_tokens=150)
    assert [len(segment.tokens) for segment in segments] == [150] * 12
    assert largest_gap(tiny.stock_model(model_folder("mistral")), segments) < 1e-4


def test_a_cache_too_small_for_one_answer_is_an_error(model_folder):
    sampler = make_sampler(model_folder(), stops=False, cache_gb=3 * TINY_PAGE_GB)
    with pytest.raises(RollwiseError, match=r"engine\.cache_gb"):
        grow(sampler, prompts(1), max_tokens=200)


def test_an_answer_of_16000_tokens_is_sampled_and_trained(model_folder):
    sampler = make_sampler(model_folder(), stops=False, cache_gb=520 * TINY_PAGE_GB, batch_tokens=2048)
    (segment,) = grow(sampler, prompts(3)[2:], children=1, max_tokens=16_000)
    learner = Learner(sampler.policy, LossSettings(), OptimSettings(), Truncation(), Ledger())
    learner.learn([[Term(segment, 1.0, 1 / 16_000)]], lr=1e-3)
    assert len(segment.tokens) == 16_000 and sampler.policy.version == 1
    assert learner.take_metrics()["sampling/sampling_logp_difference/mean"] < 1e-4


@pytest.mark.parametrize("flat", [False, True])
def test_all_stop_ids_apply_and_no_other_generation_default_does(model_folder, tmp_path, flat):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    defaults = {"eos_token_id": [tiny.EOS, 10, 11], "do_sample": True, "top_k": 2, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"min_new_tokens": 9, "temperature": 0.1}))
    segments = grow(make_sampler(str(folder), flat=flat), prompts(), children=16, max_tokens=25)

    assert {s.tokens[-1] for s in segments if s.finish is Finish.STOP} == {tiny.EOS, 10, 11}
    assert {len(s.tokens) for s in segments if s.finish is Finish.LENGTH} == {25}
    assert not any({tiny.EOS, 10, 11} & set(s.tokens[:-1].tolist()) for s in segments)
    assert largest_gap(tiny.stock_model(model_folder()), segments) < 1e-4


@pytest.mark.parametrize("vocabulary", [7, 64, 101])
@pytest.mark.parametrize("varies", ["key", "position"])
def test_draws_follow_the_distribution(vocabulary, varies):
    logits, count = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)), 40_000
    keys, positions = (range(count), [3] * count) if varies == "key" else ([3] * count, range(count))
    drawn = sample_tokens(logits.expand(count, -1), [1.3] * count, keys, positions, Truncation())
    probs = (logits.double() / 1.3).softmax(-1).numpy()
    counts = np.bincount([token for token, _, _ in drawn], minlength=vocabulary)
    assert scipy.stats.chisquare(counts, probs * count).pvalue > 1e-3
    assert drawn[0][1:] == pytest.approx((np.log(probs[drawn[0][0]]), scipy.stats.entropy(probs)), abs=1e-5)


def test_truncation_keeps_the_smallest_set_that_reaches_the_mass():
    logprobs = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    assert Truncation(top_p=0.7).apply(logprobs).exp()[0].tolist() == pytest.approx([0, 2 / 3, 0, 1 / 3])
    assert Truncation(top_k=3).apply(logprobs).exp()[0].tolist() == pytest.approx([0, 5 / 9, 1.5 / 9, 2.5 / 9])


def test_a_token_that_has_since_left_the_kept_set_is_still_trained():
    logprobs = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    kept = Truncation(top_k=1).apply(logprobs, keep=torch.tensor([0]))
    assert kept.exp()[0].tolist() == pytest.approx([1 / 6, 5 / 6, 0, 0])


def test_each_position_of_an_answer_is_drawn_anew(model_folder):
    sampler = make_sampler(model_folder(), stops=False)
    (answer,) = grow(sampler, prompts(1), children=1, temperature=1e6, max_tokens=300)
    assert scipy.stats.chisquare(np.bincount(answer.tokens, minlength=len(tiny.VOCABULARY))).pvalue > 1e-3


def test_the_length_limit_counts_what_the_ancestors_wrote(model_folder):
    sampler = make_sampler(model_folder(), stops=False)
    edge = Segment(np.array([7, 8, 9], np.int32), prompts(1)[0], Author.POLICY)
    _, answer = grow(sampler, [edge], children=1, max_tokens=5)
    assert len(answer.tokens) == 2 and answer.finish is Finish.LENGTH


def test_the_start_up_check_catches_a_head_that_it_does_not_know(model_folder, monkeypatch, caplog):
    monkeypatch.setattr("rollwise.models.head.Head.of", lambda model: linear_head(model))
    assert make_sampler(model_folder("granite")).policy.backend == Flat()
    assert "flat path" in caplog.text and "differ from the stock model's" in caplog.text


def linear_head(model):
    from rollwise.models.head import Head

    return Head(model.get_output_embeddings())


@pytest.mark.parametrize("four_bit", [False, True])
def test_an_adapter_in_bfloat16_decodes_as_pefts_layers_do(model_folder, four_bit):
    lora = LoraSettings(rank=4, alpha=6, four_bit=four_bit)
    policy = load_policy(model_folder("qwen2"), EngineSettings(device="cpu", dtype="bfloat16"), lora)
    tokens = torch.arange(6, 30)[None]
    with torch.no_grad(), policy.autocast(), policy.as_stock():
        before = decode_model(policy).model(tokens).logits
        for name, weight in policy.trainable().items():
            weight.normal_(std=0.1 if "lora_B" in name else 0.2, generator=torch.Generator().manual_seed(0))
        twin = decode_model(policy).model
        found, expected = twin(tokens).logits, policy.model(tokens).logits
    assert sum(isinstance(module, AdaptedLinear) for module in twin.modules()) == 14
    assert tiny.relative_error(found, expected) < 0.05 < 0.3 < tiny.relative_error(before, expected)
