"""Answers that agree share their work, and nothing else changes."""

import contextlib
import dataclasses
import types

import looping
import numpy as np
import pytest
import tiny
import torch
from unmerged import unmerged

from rollwise.backends.kv_cache import PAGE, KVCache, pages_for
from rollwise.backends.sampling import scores, tempered
from rollwise.backends.state_cache import FEWEST_SLOTS, StateCache
from rollwise.backends.stock.paged_attention import slots_of
from rollwise.inference.request import Edge, Request
from rollwise.inference.scheduler import TreeSampler
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.learner.learner import Learner
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger, compute
from rollwise.models.head import Targets
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Finish, Segment, Term, stream

PAGE_GB = PAGE * 2 * 2 * 16 * 4 / 2**30
COLD = 0.12  # at which a random model's answers agree for a few tokens


@pytest.fixture(scope="module")
def policies(model_folder):
    families = {"llama": "fused", "mistral": "torch", "gemma2": "auto", "qwen3_5_text": "fused"}
    families |= {"granitemoehybrid": "native", "qwen3_next": "torch"}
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


@pytest.mark.parametrize("seed", range(18))
def test_samples_and_gradient_are_those_of_separate_answers(policies, seed):
    rng = np.random.default_rng(seed)
    policy = policies[seed % 6]
    edge = [None, Edge(5), Edge(7, ("a", "3"))][rng.integers(3)]
    usual = Request(COLD, 14 if edge else 45, stop=("7", "b c")[: rng.integers(3)], edge=edge)
    other = [Request(0, 9), Request(2 * COLD, 9, scored_at=COLD), dataclasses.replace(usual, max_tokens=3)]
    requests = [usual] * 5 + other * 2
    prompts = [tiny.random_tokens(rng, length) for length in rng.choice([1, 5, 40], 2)]
    truncation = [Truncation(), Truncation(top_k=3)][(seed + seed // 6) % 2]
    engine = [{}, {"max_rows": 3}, {"cache_gb": 5 * PAGE_GB}][seed // 6]  # a hybrid has half the keys, in half of it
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
@pytest.mark.parametrize("model", [0, 3])
def test_no_input_is_computed_twice(policies, model, edge):
    policy = policies[model]
    segments, ledger = sample(policy, [Request(COLD, 12, edge=edge)] * 8, [[7, 8, 9], [20] * 5])
    Learner(policy, LossSettings(), OptimSettings(), Truncation(), ledger).accumulate([Term(s, 1, 1) for s in segments])
    assert ledger["tokens/learner"] == tiny.trie_size(segments)
    assert ledger["tokens/decoded"] < ledger["tokens/generated"]
    if edge is None:  # observations that only begin alike are prefilled apart
        assert ledger["tokens/decoded"] + ledger["tokens/prefilled"] == tiny.trie_size(segments)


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


class Hashing:
    """A runner whose cache holds the inputs themselves, and whose draws follow from all that a row reads.

    With `slots`, it also has a recurrent state: the path's inputs, and their number.
    """

    prefill_tokens = 30

    def __init__(self, stride, pages, slots):
        self.stride = stride
        self.states = StateCache([torch.full((slots, 300), -1)]) if slots else None
        self.cache = KVCache([(torch.zeros(pages), torch.zeros(pages))], Ledger(), self.states)
        self.held = np.full(pages * PAGE, -1)

    @staticmethod
    def token(inputs, key, position):
        """One in twelve is the key's own."""
        is_own = stream(key, position) % 12 == 0
        return stream(*inputs, *[key] * is_own) % 40

    def session(self, ledger):
        return contextlib.nullcontext()

    def prefill(self, spans):
        for span in spans:
            self.held[slots_of(span.entry)[span.position :][: len(span.tokens)]] = span.tokens
            if self.states:
                source = self.states.slot(span.entry.parent if span.position == span.entry.start else span.entry)
                self.scan(source, self.states.slot(span.entry), span.tokens.tolist())

    def scan(self, source, target, tokens):
        (pool,) = self.states.pools
        read = [*pool[source, : pool[source, -1]].tolist(), *tokens]
        pool[target, : len(read)] = torch.tensor(read)
        pool[target, -1] = len(read)
        return read

    def advance(self, rows, pages, counts, truncation):
        draws = {draft: [] for row in rows for draft in row}
        for row, path, count in zip(rows, pages, counts, strict=True):
            fills = self.cache.page_fill[path]
            assert self.cache.page_start[path].tolist() == (fills.cumsum() - fills).tolist()
            slots = np.concatenate([page * PAGE + np.arange(fill) for page, fill in zip(path, fills, strict=True)])
            for step, end in enumerate(range(len(slots) - count, len(slots))):
                self.held[slots[end]] = draws[row[0]][-1][0] if step else row[0].last
                if self.states:
                    (slot,) = self.cache.state_slots([path])
                    assert self.scan(slot, slot, [self.held[slots[end]]]) == self.held[slots[: end + 1]].tolist()
                for draft in row:
                    token = self.token(
                        self.held[slots[: end + 1]].tolist(), draft.segment.key, len(draft.tokens) + step
                    )
                    draws[draft].append((token, 0, 0))
        return list(draws.values())


@pytest.mark.parametrize("seed", range(30))
def test_rows_read_their_own_paths_in_bursts_and_a_cache_that_barely_fits(policies, seed):
    """Requests come late and out of order, as an agent's do. The smallest cache holds just the longest path."""
    rng = np.random.default_rng(seed)
    max_rows = int(rng.choice([1, 3, 50]))
    slots = [0, 0, FEWEST_SLOTS, 8, 200][seed // 6]
    runner = Hashing([1, 16][seed % 2], pages_for(40 + 2 * 44) + int(rng.choice([0, 1, 4, 200])), slots)
    settings = policies[0].settings.model_copy(update={"max_rows": max_rows})
    backend = types.SimpleNamespace(runner=lambda _: runner)
    policy = dataclasses.replace(policies[0], backend=backend, settings=settings, stop_ids=frozenset([0]))
    sampler = TreeSampler(policy, Truncation(), Ledger())
    request = Request(1, 44, edge=[None, Edge(15), Edge(33)][seed % 3], continued=bool(rng.integers(2)))
    shared = rng.integers(1, 40, 40, dtype=np.int32)
    roots = [Segment(shared[:length], key=key) for key, length in enumerate(rng.choice([1, 17, 33, 40], 3))]
    parents = roots * 5
    pending = 0
    with sampler.session():
        while parents or pending:
            while parents and (not pending or rng.random() < 0.8):
                sampler.submit(parents.pop(rng.integers(len(parents))), request)
                pending += 1
            for segment in sampler.step():
                pending -= 1
                tokens = segment.sequence().tolist()
                ends = enumerate(range(segment.start, segment.end))
                assert segment.tokens.tolist() == [runner.token(tokens[:end], segment.key, at) for at, end in ends]
                if segment.finish is not Finish.LENGTH and segment.written < 44 and segment.depth < 5:
                    is_answered = segment.tokens[-1] % 2
                    parents += [
                        Segment(segment.tokens[:9], segment, Author.ENVIRONMENT) if is_answered else segment
                    ] * 2
            assert len(sampler._running) <= max_rows
    assert runner.cache.available == runner.cache.capacity


@pytest.mark.parametrize("truncation", [Truncation(), Truncation(top_k=3), Truncation(top_p=0.6)])
def test_tokens_of_a_shared_row_are_scored_as_the_learner_scores_them(truncation):
    logits = torch.randn(2, 9, generator=torch.Generator().manual_seed(0))
    temperatures = torch.tensor([0.7, 1])
    places, tokens = torch.cartesian_prod(torch.arange(2), torch.arange(9)).T
    targets = Targets(tokens, temperatures[places], truncation)
    expected = targets.pick(targets.logprobs(logits[places]))
    assert torch.allclose(scores(tempered(logits, temperatures), places, tokens, truncation), expected, atol=1e-5)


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


def test_earlier_turns_states_give_way_to_the_latest(policies):
    def prefilled(slots):
        backend = types.SimpleNamespace(runner=lambda _: Hashing(1, 900, slots))
        sampler = TreeSampler(
            dataclasses.replace(policies[0], backend=backend, stop_ids=frozenset([0])), Truncation(), Ledger()
        )
        request = Request(1, 25, continued=True)
        with sampler.session():
            running = {sampler.submit(Segment(np.full(5, 7 + key, np.int32), key=key), request) for key in range(12)}
            while running:
                for turn in sampler.step():
                    running.remove(turn)
                    if len(turn.path()) < 12:
                        running.add(sampler.submit(Segment(np.full(9, 7, np.int32), turn, Author.ENVIRONMENT), request))
        return sampler.ledger["tokens/prefilled"]

    assert prefilled(20) < 1.2 * prefilled(400)
