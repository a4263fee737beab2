"""Answers that agree share their work, and nothing else changes."""

import contextlib
import dataclasses

import looping
import numpy as np
import pytest
import tiny
from unmerged import unmerged

from rollwise.backends.kv_cache import PAGE
from rollwise.inference.request import Edge, Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.learner.learner import Learner
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger, compute
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Finish, Segment, Term

PAGE_GB = PAGE * 2 * 2 * 16 * 4 / 2**30
COLD = 0.12  # at which a random model's answers agree for a few tokens


@pytest.fixture(scope="module")
def policies(model_folder):
    families = {"llama": "fused", "mistral": "torch", "gemma2": "auto"}
    return [
        load_policy(model_folder(name), EngineSettings(device="cpu", kernels=own), LoraSettings())
        for name, own in families.items()
    ]


def sample(policy, requests, prompts, truncation=None, **engine):
    """Every edge has two children, and an environment answers those that end in an odd token."""
    policy = dataclasses.replace(policy, settings=policy.settings.model_copy(update=engine))
    sampler = sampler_for(policy, truncation or Truncation(), Ledger())
    roots = [Segment(np.array(tokens, np.int32), key=key) for key, tokens in enumerate(prompts)]
    with sampler.session():
        pending = {sampler.submit(root, request): request for root in roots for request in requests}
        while pending:
            for segment in sampler.step():
                request = pending.pop(segment)
                if segment.finish is Finish.EDGE:
                    parent = segment
                    if segment.tokens[-1] % 2:
                        parent = Segment(segment.tokens[:3], segment, Author.ENVIRONMENT)
                    pending |= {sampler.submit(parent, request): request for _ in range(2)}
        cache = sampler._runner.cache
        assert cache.available == cache.capacity
    return [s for root in roots for s in root.walk() if s.author is Author.POLICY], sampler.ledger


def trie_size(segments):
    """The inputs of all their paths, counted once in each tree."""
    return len({(s.path()[0], *s.sequence()[:end]) for s in segments for end in range(1, s.end)})


@pytest.mark.parametrize("seed", range(18))
def test_samples_and_gradient_are_those_of_separate_answers(policies, seed):
    rng = np.random.default_rng(seed)
    policy = policies[seed % 3]
    edge = [None, Edge(5), Edge(7, ("a", "3"))][rng.integers(3)]
    usual = Request(COLD, 14 if edge else 45, stop=("7", "b c")[: rng.integers(3)], edge=edge)
    other = [Request(0, 9), Request(2 * COLD, 9, scored_at=COLD), dataclasses.replace(usual, max_tokens=3)]
    requests = [usual] * 5 + other * 2
    prompts = [tiny.random_tokens(rng, length) for length in rng.choice([1, 5, 40], 2)]
    truncation = [Truncation(), Truncation(top_k=3)][seed // 3 % 2]
    engine = [{}, {"max_rows": 3}, {"cache_gb": 5 * PAGE_GB}][seed // 6]
    budget = int(rng.choice([30, 10**6]))
    results = []
    for merging in (contextlib.nullcontext(), unmerged()):
        with merging:
            segments, ledger = sample(policy, requests, [*prompts, prompts[0]], truncation, **engine)
            # With log-probs of an earlier policy, equal tokens of opposite advantage clip differently.
            terms = [Term(s, (-1) ** place * (1 + place % 3), 0.1) for place, s in enumerate(segments)]
            sampled = np.concatenate([s.logprobs for s in segments])
            for place, segment in enumerate(segments):
                segment.version = -1
                segment.logprobs = segment.logprobs + np.float32(0.5 * (place % 3 - 1))
            learner = Learner(policy, LossSettings(), OptimSettings(), truncation, ledger)
            learner.budget = budget
            assert learner.accumulate(terms)
            results.append((segments, sampled, tiny.gradient(policy.model), ledger))

    (segments, logprobs, gradient, ledger), (alone, expected, plain_gradient, plain) = results
    assert [(s.tokens.tolist(), s.finish) for s in segments] == [(s.tokens.tolist(), s.finish) for s in alone]
    assert logprobs == pytest.approx(expected, abs=1e-3)
    assert [s.entropy for s in segments] == pytest.approx([s.entropy for s in alone], abs=1e-2)
    assert tiny.relative_error(gradient, plain_gradient) < 1e-3
    assert ledger["tokens/decoded"] < ledger["tokens/generated"] == plain["tokens/generated"] == plain["tokens/decoded"]
    assert ledger["tokens/learner"] < plain["tokens/learner"]
    assert bool(ledger["evictions"]) == ("cache_gb" in engine)


@pytest.mark.parametrize("edge", [None, Edge(4)])
def test_no_input_is_computed_twice(policies, edge):
    policy = policies[0]
    segments, ledger = sample(policy, [Request(COLD, 12, edge=edge)] * 8, [[7, 8, 9], [20] * 5])
    Learner(policy, LossSettings(), OptimSettings(), Truncation(), ledger).accumulate([Term(s, 1, 1) for s in segments])
    assert ledger["tokens/learner"] == trie_size(segments)
    assert ledger["tokens/decoded"] < ledger["tokens/generated"]
    if edge is None:  # observations that only begin alike are prefilled apart
        assert ledger["tokens/decoded"] + ledger["tokens/prefilled"] == trie_size(segments)


def test_the_turns_of_equal_episodes_are_one_row(policies):
    policy = dataclasses.replace(policies[0], stop_ids=frozenset())
    segments, ledger = sample(policy, [Request(0, 12, edge=Edge(3))] * 4, [[7, 8, 9]])
    assert any(s.parent.author is Author.ENVIRONMENT for s in segments)
    assert ledger["tokens/decoded"] == 12
    assert ledger["tokens/prefilled"] == segments[-1].end - 1 - 12


def test_pages_that_no_answer_needs_are_free_again(policies):
    _, ledger = sample(
        policies[0], [Request(COLD, 20)] * 8, [[n] for n in range(6, 26)], max_rows=8, cache_gb=40 * PAGE_GB
    )
    assert ledger["evictions"] == 0


STATES = {"graph.schedule": [3, 2, 2], "graph.edge_tokens": 2, "graph.state": looping.is_digit}
AGENT = {"agent.environment": looping.nudge, "agent.turns": 3, "agent.stop": "a", "max_tokens": 16}
RUNS = {
    "grpo": {"optim.passes": 2, "loss.kl": 0.1, "sampling.stop": ["7", "c "], "eval.holdout": 2},
    "repo": {"method": "repo", "order.revisit": 1, "engine.cache_gb": 4 * PAGE_GB},
    "eframe": {"method": "eframe", "rehearse.every": 2, "engine.batch_tokens": 20},
    "graphpo": {"method": "graphpo", **STATES},
    "gspo": {"method": "gspo", "optim.passes": 2, "lora.rank": 2},
    "auto": {"method": "auto"},
    "agent": AGENT,
}


def has_even_length(completions, **_):
    return [float(len(text) % 2 == 0) + sum(map(ord, text)) % 5 / 10 for text in completions]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_ends_in_the_same_weights(model_folder, tmp_path, name):
    settings = {"data": looping.ROWS[:6], "steps": 3, "samples": 6, "sampling.temperature": 0.3} | RUNS[name]
    merged = looping.train(model_folder(), tmp_path / "merged", has_even_length, **settings)
    with unmerged():
        plain = looping.train(model_folder(), tmp_path / "plain", has_even_length, **settings)
    for found, expected in zip(merged.metrics, plain.metrics, strict=True):
        for key in ("reward", "tokens/generated", "tokens/trained", "eval/accuracy", "eval/mean_length"):
            assert found.get(key) == expected.get(key)
    found, expected = looping.steps(merged)[-1], looping.steps(plain)[-1]
    assert found["tokens/decoded"] < expected["tokens/decoded"] and compute(found) < compute(expected)
    start = looping.weights(model_folder())
    assert tiny.relative_error(looping.weights(merged.model) - start, looping.weights(plain.model) - start) < 0.01


def test_totals_from_before_merging_count_every_token_as_decoded():
    totals = dict(Ledger().totals(), **{"tokens/generated": 90, "tokens/summary": 10})
    del totals["tokens/decoded"]
    ledger = Ledger()
    ledger.restore(totals)
    assert compute(totals) == compute(ledger.totals()) == ledger["tokens/decoded"] == 100
