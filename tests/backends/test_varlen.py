"""Tree attention on FlashAttention. The kernel has no CPU form, so without a GPU its contract stands in for it."""

from unittest import mock

import looping
import nogpu
import numpy as np
import pytest
import tiny
import torch

from rollwise.backends import choice
from rollwise.backends.cuda import backend as cuda
from rollwise.backends.cuda import varlen
from rollwise.backends.cuda.runner import PagedRunner
from rollwise.backends.kv_cache import Entry, spans_of
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.paged_attention import slots_of
from rollwise.inference.startup import load_policy
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.tree import Author, Segment

DEVICE = nogpu.DEVICE
HALF = EngineSettings(device=DEVICE.type, dtype="bfloat16", cache_gb=0.01)


@pytest.fixture
def calls():
    """The number of keys in each call of the stand-in."""
    with nogpu.flash_attention() as calls, mock.patch.object(cuda, "flash_serves", lambda *_: True):
        yield calls


def compare(segments, layer, heads=6, kv_heads=2, dim=16):
    torch.manual_seed(0)
    packed = Packed(segments, DEVICE)
    *inputs, cotangent = (
        torch.randn(len(packed.tokens), count, dim, device=DEVICE).to(nogpu.HALF)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    results = []
    for plan, dtype in ((varlen.VarlenTree(packed, packed.positions), nogpu.HALF), (packed, torch.float32)):
        own = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = plan.attend(*own, layer)
        own += [] if layer.sinks is None else [layer.sinks]
        results.append([out.detach(), *torch.autograd.grad(out, own, cotangent.to(dtype))])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 3 * torch.finfo(nogpu.HALF).eps * max(expected.norm(), cotangent.norm() / 9)


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("seed", range(6))
def test_output_and_gradients_equal_masked_attentions(calls, monkeypatch, seed, window):
    if seed % 2:
        monkeypatch.setattr(varlen, "_MOST_KEYS", 100)
    rng = np.random.default_rng(seed)
    roots = [tiny.random_tree(rng, depth, longest=(3, 40, 40)[seed % 3]) for depth in (1, 3, 2)]
    sinks = torch.linspace(-1, 4, 6, device=DEVICE, requires_grad=True) if seed >= 3 else None
    compare([segment for root in roots for segment in root.walk()], Layer(0.3, window, None, sinks=sinks))
    assert calls or DEVICE.type == "cuda"


def group(prompt, answers):
    root = Segment(np.zeros(prompt, np.int32))
    return [root, *(Segment(np.full(n, own, np.int32), root, Author.POLICY) for own, n in enumerate(answers))]


def test_prompts_that_share_a_prefix(calls):
    segments = [*group(100, [5, 9]), *group(120, [3]), *group(90, [4, 4])]
    assert len(Packed(segments, DEVICE).tokens) < 150
    compare(segments, Layer(0.3, None, None))


def test_chains_of_one_token(calls):
    compare(group(1, [1, 1]), Layer(0.3, None, None))


@pytest.mark.cuda
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(16, 8, None), (28, 4, None), (32, 8, 512)])
def test_groups_of_real_sizes(heads, kv_heads, window):
    segments = [*group(700, range(1, 2000, 250)), *group(3000, [20] * 64)]
    compare(segments, Layer(128**-0.5, window, None), heads, kv_heads, dim=128)


@pytest.mark.parametrize(("prompt", "answer"), [(20, 40), (200, 3)])
def test_the_backward_pass_keeps_at_most_two_copies_of_the_keys(calls, prompt, answer):
    packed = Packed(group(prompt, [answer] * 8), DEVICE)
    inputs = [torch.ones(len(packed.tokens), 1, 8, dtype=nogpu.HALF, device=DEVICE, requires_grad=True)] * 3
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape[:1]), lambda x: x):
        varlen.VarlenTree(packed, packed.positions).attend(*inputs, Layer(1, None, None))
    assert len(packed.tokens) <= max(kept)[0] <= 2 * len(packed.tokens)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt_oss"])
def test_prefill_fills_the_cache_as_the_masked_one_does(calls, model_folder, family):
    policy = load_policy(model_folder(family), HALF)
    assert policy.backend.flash
    segments = tiny.random_tree(np.random.default_rng(1), 2, longest=70).walk()
    filled = []
    for flash in (True, False):
        runner = PagedRunner(policy.backend, policy, flash)
        with mock.patch.object(runner, "_step_inputs"), runner.session(Ledger()):
            entries = {}
            for segment in segments:
                entries[segment] = Entry(segment, entries.get(segment.parent), segment.inputs)
                runner.cache.append(entries[segment], len(segment.inputs))
            spans = [span for entry in entries.values() for span in spans_of(entry, 9)]
            runner.prefill(spans[:5])
            runner.prefill(spans[5:])
            slots = np.concatenate([slots_of(entry) for entry in entries.values()])
            filled.append(runner.cache.layers[-1][1].transpose(1, 2).flatten(0, 1)[slots].float())
    assert tiny.relative_error(*filled) < 0.02


@pytest.mark.parametrize("settings", [{}, {"lora.rank": 2, "loss.kl": 0.1, "engine.checkpointing": "always"}])
def test_a_step_of_the_loop_has_the_masked_paths_gradient(calls, model_folder, tmp_path, monkeypatch, settings):
    gradients = looping.watch_gradients(monkeypatch)
    settings = settings | {"steps": 1, "engine.dtype": "bfloat16", "engine.kernels": "torch"}
    with mock.patch.object(choice, "find_fault", lambda _: None):  # so that all calls are the learner's
        looping.train(model_folder("qwen2"), tmp_path / "flash", **settings)
    assert calls
    with mock.patch.object(cuda, "flash_serves", lambda *_: False):
        looping.train(model_folder("qwen2"), tmp_path / "masked", **settings)
    assert 0 < tiny.relative_error(*gradients) < 0.05


def test_only_the_layers_that_it_cannot_serve_take_masked_attention(calls, tmp_path, monkeypatch):
    """Gemma 4's global heads have 512 channels."""
    folder = tiny.save_model("gemma4_text", tmp_path, global_head_dim=264, initializer_range=0.05)
    model = tiny.stock_model(folder)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data /= 16  # it scales scores by these alone, and bfloat16 cannot hold sharp ones
    model.save_pretrained(folder)
    policy = load_policy(folder, HALF, LoraSettings())
    widths, attend = [], varlen.Varlen.attend
    monkeypatch.setattr(varlen.Varlen, "attend", lambda *given: widths.append(given[1].shape[2]) or attend(*given))
    policy.backend.logits(policy, Segment(np.arange(9, dtype=np.int32)))
    assert policy.backend.flash and widths == [8]


def keys_of_the_chain_alone():
    chains = varlen.chains_of
    cut = lambda positions: [varlen.Chain(c.queries, c.keys[-c.queries :]) for c in chains(positions)]  # noqa: E731
    return mock.patch.object(varlen, "chains_of", cut)


def no_gradient_for_keys_and_values():
    gather = varlen._from_row
    return mock.patch.object(varlen, "_from_row", lambda x, rows: gather(x.detach(), rows))


@pytest.mark.parametrize(
    ("family", "fault", "cause"),
    [
        ("llama", keys_of_the_chain_alone, "on a tree differ"),
        ("llama", no_gradient_for_keys_and_values, "gradient differs"),
    ],
)
def test_at_start_up_a_fault_leads_to_masked_attention(calls, model_folder, caplog, family, fault, cause):
    with fault():
        policy = load_policy(model_folder(family), HALF, LoraSettings())
    assert type(policy.backend) is Stock and cause in caplog.text
    assert all(weight.grad is None for weight in policy.model.parameters())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the kernel is there")
def test_so_does_a_missing_kernel(model_folder, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "flash_serves", lambda *_: True)
    policy = load_policy(model_folder(), HALF)
    assert type(policy.backend) is Stock and "use masked attention" in caplog.text
