"""The fused decoder and shared prefixes, against flat sequences through the stock model."""

import gc
import json
import weakref

import looping
import numpy as np
import pytest
import tiny
import torch

from rollwise.inference.request import Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.learner.learner import Learner
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.rollout.growth import extend, grow
from rollwise.tree import Segment, Term

TOLERANCES = {"fused": 1e-4, "fused-onednn": 1e-4, "fused-int16": 5e-3, "fused-bfloat16": 0.1, "torch": 1e-4}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 9},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 8, "num_attention_heads": 6},
    "qwen3_5_text": {"head_dim": 16, "linear_value_head_dim": 136},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Biases and norms start as zeros and ones, which would hide their faults."""
    root = tmp_path_factory.mktemp("fused")
    for family, changes in MODELS.items():
        model = tiny.stock_model(tiny.save_model(family, root / family, **changes))
        for weight in (weight for weight in model.parameters() if weight.dim() == 1):
            weight.data += 0.2 * torch.randn_like(weight)
        model.save_pretrained(root / family)
    return {family: str(root / family) for family in MODELS}


@pytest.fixture(autouse=True)
def _everything_in_the_arena(monkeypatch):
    monkeypatch.setattr("rollwise.backends.cpu.arena._SMALLEST", 1)
    monkeypatch.setattr("rollwise.backends.cpu.fused.matmuls.SMALLEST", 0)


def make_learner(folder, rank=0, modules=None, **engine):
    policy = load_policy(folder, EngineSettings(device="cpu", **engine), LoraSettings(rank=rank, modules=modules))
    return Learner(policy, LossSettings(), OptimSettings(), Truncation(), Ledger())


def prompts():
    """All begin with 100 tokens, and three with 40 more. One is only that beginning, and one comes twice."""
    rng = np.random.default_rng(0)
    system, tools, *own = (tiny.random_tokens(rng, count) for count in (100, 40, 30, 25, 35))
    for index, tokens in enumerate(own):
        tokens[0] = 20 + index
    tools[0] = 30
    parts = [[system, tools, own[0]], [system, own[1]], [system, tools, own[2]], [system, tools], [system, own[1]]]
    return [Segment(np.concatenate(each), key=key) for key, each in enumerate(parts)]


DISTINCT = 100 + 40 + 30 + 25 + 35


def sample(policy, roots, ledger=None):
    async def answers():
        return await extend([(root, Request(0.9, 40)) for root in roots for _ in range(3)])

    return grow(sampler_for(policy, Truncation(), ledger or Ledger()), [answers()])[0]


def terms_of(answers):
    return [Term(answer, (-1.0) ** index, 1.0) for index, answer in enumerate(answers)]


def flat_gradient(stock, terms):
    stock.zero_grad()
    for term in terms:
        (-term.advantage * tiny.flat_logprobs(stock, term.segment).sum()).backward()
    return tiny.gradient(stock)


def check_a_step(learner, stock, tolerance):
    answers = sample(learner.policy, prompts())
    gaps = [tiny.flat_logprobs(stock, answer).detach().numpy() - answer.logprobs for answer in answers]
    assert np.abs(np.concatenate(gaps)).mean() < tolerance
    assert learner.accumulate(terms_of(answers))
    assert tiny.relative_error(tiny.gradient(learner.policy.model), flat_gradient(stock, terms_of(answers))) < tolerance


@pytest.mark.parametrize("kernels", TOLERANCES)
@pytest.mark.parametrize("family", MODELS)
def test_samples_and_gradient_equal_the_stock_models(library, folders, family, kernels):
    learner = make_learner(folders[family], kernels=kernels, batch_tokens=200)
    check_a_step(learner, tiny.stock_model(folders[family]), TOLERANCES[kernels])


@pytest.mark.parametrize("family", MODELS)
def test_without_a_compiler_the_decoder_is_still_fused(folders, monkeypatch, family):
    monkeypatch.setenv("CC", "no-such-compiler")
    learner = make_learner(folders[family], batch_tokens=200)
    assert learner.policy.backend.decoder(learner.policy).library is None
    check_a_step(learner, tiny.stock_model(folders[family]), 1e-4)


@pytest.mark.parametrize("checkpointing", ["always", "never"])
@pytest.mark.parametrize(
    ("family", "kernels", "modules"),
    [
        ("qwen2", "fused", None),
        ("qwen2", "fused-int16", None),
        ("qwen2", "fused", ["q_proj"]),
        ("qwen3_5_text", "fused", None),
    ],
)
def test_lora_equals_pefts(library, folders, family, kernels, modules, checkpointing):
    learner = make_learner(folders[family], 4, modules, kernels=kernels, batch_tokens=200, checkpointing=checkpointing)
    stock = make_learner(folders[family], 4, modules, flat=True).policy
    weights = {name: 0.05 * torch.randn_like(weight) for name, weight in stock.trainable().items()}
    stock.set_weights(weights)
    learner.policy.set_weights(weights)
    check_a_step(learner, stock.model, TOLERANCES[kernels])


def test_converted_weights_follow_every_change(library, folders):
    learner, stock = make_learner(folders["llama"], kernels="fused-int16"), tiny.stock_model(folders["llama"])
    terms = [Term(answer, 1.0, 1.0, imitated=True) for answer in sample(learner.policy, prompts()[:1])]
    halved = {name: weight / 2 for name, weight in learner.policy.trainable().items()}
    for change in (lambda: learner.learn([terms], lr=0.02), lambda: learner.policy.set_weights(halved)):
        change()
        stock.load_state_dict(learner.policy.model.state_dict())
        learner.accumulate(terms)
        assert tiny.relative_error(tiny.gradient(learner.policy.model), flat_gradient(stock, terms)) < 5e-3


@pytest.mark.parametrize(("kernels", "budget"), [("fused", 300), ("fused", 10**6), ("torch", 10**6)])
def test_a_shared_prefix_is_prefilled_and_trained_once(folders, kernels, budget):
    learner, ledger = make_learner(folders["llama"], kernels=kernels, batch_tokens=budget), Ledger()
    answers = sample(learner.policy, prompts(), ledger)
    assert ledger["tokens/prefilled"] == DISTINCT - 2
    learner.accumulate(terms_of(answers))
    inputs = len({tuple(answer.sequence()[:end]) for answer in answers for end in range(1, answer.end)})
    again = 2 * 40 + 25 if budget == 300 else 0  # what only some prompts share is computed in each of their batches
    assert inputs <= learner._ledger["tokens/backward"] <= inputs + 5 + again


def test_prompts_that_come_later_find_the_prefix_and_a_small_cache_changes_nothing(folders):
    def tokens(**engine):
        policy, ledger, roots = make_learner(folders["llama"], **engine).policy, Ledger(), prompts()

        async def in_turns():
            first = await extend([(root, Request(1, 40)) for root in roots[:2]])
            return first + await extend([(root, Request(1, 40)) for root in roots[2:]])

        (answers,) = grow(sampler_for(policy, Truncation(), ledger), [in_turns()])
        return [answer.tokens.tolist() for answer in answers], ledger

    (roomy, ledger), (cramped, tight) = tokens(), tokens(cache_gb=10 * 32 * 2 * 2 * 16 * 4 / 2**30)
    assert roomy == cramped == tokens(flat=True)[0]
    assert ledger["tokens/prefilled"] < DISTINCT + 100 and tight["evictions"]


@pytest.mark.parametrize("kernels", ["fused-int16", "fused-bfloat16"])
def test_a_run_behind_a_system_prompt_resumes_exactly_on_its_own_kernels(library, model_folder, tmp_path, kernels):
    given = {"system": "add the numbers. " * 5, "loss.kl": 0.1, "engine.batch_tokens": 60}
    named = given | {"engine.kernels": kernels}
    looping.train(model_folder(), tmp_path / "whole", steps=3, **named)
    looping.train(model_folder(), tmp_path / "parts", steps=1, **named)
    looping.train(model_folder(), tmp_path / "parts", steps=3, resume=True, **given)
    whole, parts = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("whole", "parts"))
    assert whole == parts and json.loads((tmp_path / "parts/run.json").read_text())["kernels"] == kernels


def test_the_decoder_does_not_keep_its_model_alive(folders):
    learner = make_learner(folders["llama"])
    sample(learner.policy, prompts()[:1])
    kept = weakref.ref(learner.policy.backend.decoder(learner.policy))
    del learner
    gc.collect()
    assert kept() is None
