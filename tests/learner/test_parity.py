"""The packed tree against flat sequences through the stock model."""

import numpy as np
import pytest
import tiny
import torch

from rollwise.backends.flat import Flat
from rollwise.backends.memory import extent
from rollwise.backends.stock.packed import Packed
from rollwise.errors import RollwiseError
from rollwise.inference.startup import load_policy
from rollwise.learner.learner import Learner
from rollwise.learner.packing import micro_batches
from rollwise.learner.passes import Pass
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models import head
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.tree import Author, Segment, Term


def make_learner(folder, loss=None, rank=0, **engine):
    policy = load_policy(folder, EngineSettings(**{"device": "cpu"} | engine), LoraSettings(rank=rank))
    return Learner(policy, LossSettings(**loss or {}), OptimSettings(), Truncation(), Ledger())


def random_terms(stock, seed, drift=0.0):
    """Terms over random trees. With drift, they come from older weights whose log-probs were different."""
    rng, terms = np.random.default_rng(seed), []
    for depth in (1, 2, 5):
        for segment in tiny.random_tree(rng, depth).walk():
            if segment.author is Author.POLICY:
                logprobs = tiny.flat_logprobs(stock, segment).detach().numpy()
                segment.logprobs = (logprobs + drift * rng.normal(size=len(logprobs))).astype(np.float32)
                segment.version = -1 if drift else 0
                terms.append(Term(segment, rng.normal() * (rng.random() < 0.7), rng.random()))
    return terms


def flat_gradient(stock, terms, clip=(0.8, 1.2), dual=None, kl=0.0, reference=None):
    stock.zero_grad()
    for term in terms:
        logprobs, a = tiny.flat_logprobs(stock, term.segment), term.advantage
        ratio = (logprobs - torch.from_numpy(term.segment.logprobs)).exp()
        loss = -torch.min(ratio * a, ratio.clamp(*clip) * a)
        if dual and a < 0:
            loss = loss.clamp(max=-dual * a)
        if kl:
            d = tiny.flat_logprobs(reference, term.segment).detach() - logprobs
            loss = loss + kl * (d.exp() - d - 1)
        (loss.sum() * term.weight).backward()
    return tiny.gradient(stock)


def tree_gradient(learner, terms):
    assert learner.accumulate(terms)
    return tiny.gradient(learner.policy.model)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_and_gradient_equal_the_stock_models(model_folder, family, seed):
    stock, learner = tiny.stock_model(model_folder(family)), make_learner(model_folder(family))
    assert isinstance(learner.policy.backend, Flat) == (family not in tiny.TREE_FAMILIES)
    terms = random_terms(stock, seed)

    (batch,) = micro_batches(terms, 10**6)
    found = Pass(batch, torch.device("cpu"), Truncation(), Ledger()).logprobs(learner.policy)
    expected = torch.from_numpy(np.concatenate([term.segment.logprobs for term in batch.terms]))
    assert (found - expected).abs().max() < 1e-4
    assert tiny.relative_error(tree_gradient(learner, terms), flat_gradient(stock, terms)) < 1e-4


@pytest.mark.parametrize("checkpointing", ["auto", "always", "never"])
@pytest.mark.parametrize("budget", [1, 60, 200, 10**6])
@pytest.mark.parametrize("kernels", ["fused", "torch"])
def test_gradient_is_independent_of_budget_chunks_and_checkpointing(
    model_folder, monkeypatch, budget, checkpointing, kernels
):
    monkeypatch.setattr("rollwise.backends.cpu.fused.head.CHUNK_LOGITS", 0)
    monkeypatch.setattr("rollwise.backends.cpu.fused.head.FEWEST_ROWS", 37)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 37 * len(tiny.VOCABULARY))
    stock = tiny.stock_model(model_folder())
    terms = random_terms(stock, seed=2)
    learner = make_learner(model_folder(), batch_tokens=budget, checkpointing=checkpointing, kernels=kernels)
    assert tiny.relative_error(tree_gradient(learner, terms), flat_gradient(stock, terms)) < 1e-4


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", tiny.TREE_FAMILIES)
def test_recomputing_what_is_cheap_leaves_the_gradient(model_folder, family, rank):
    terms = random_terms(tiny.stock_model(model_folder(family)), seed=2)
    plain = make_learner(model_folder(family), rank=rank, checkpointing="never", kernels="torch")
    (batch,) = micro_batches(plain.needed(terms), plain.budget)
    sparing = make_learner(model_folder(family), rank=rank, batch_tokens=batch.size, kernels="torch")
    assert extent(sparing.policy.settings, "cpu", batch.size, sparing.budget) == "cheap"
    assert tiny.relative_error(tree_gradient(sparing, terms), tree_gradient(plain, terms)) < 1e-6


def test_skipping_zero_advantages_saves_work_and_leaves_the_gradient(model_folder, monkeypatch):
    terms = random_terms(tiny.stock_model(model_folder()), seed=3)
    pruning, plain = make_learner(model_folder()), make_learner(model_folder())
    monkeypatch.setattr(plain, "needed", list)
    assert tiny.relative_error(tree_gradient(pruning, terms), tree_gradient(plain, terms)) < 1e-5
    assert pruning._ledger["tokens/learner"] < plain._ledger["tokens/learner"]


def test_clipping_dual_clip_and_kl_follow_the_formula(model_folder):
    stock, reference = tiny.stock_model(model_folder()), tiny.stock_model(model_folder())
    learner = make_learner(model_folder(), {"clip_high": 0.28, "dual_clip": 2.0, "kl": 0.3})
    with torch.no_grad():
        for ours, theirs in zip(learner.policy.model.parameters(), stock.parameters(), strict=True):
            ours.copy_(theirs.mul_(1.05))
    terms = random_terms(stock, seed=4, drift=0.6)
    expected = flat_gradient(stock, terms, (0.8, 1.28), dual=2.0, kl=0.3, reference=reference)
    assert tiny.relative_error(tree_gradient(learner, terms), expected) < 1e-4
    metrics = learner.take_metrics()
    assert 0.2 < metrics["clip_ratio/region_mean"] < 0.7 and metrics["kl"] > 0


def test_loras_reference_is_the_base_model_whose_weights_never_move(model_folder):
    stock, learner = tiny.stock_model(model_folder()), make_learner(model_folder(), {"kl": 0.1}, rank=4)
    frozen = {n: w.clone() for n, w in learner.policy.model.named_parameters() if not w.requires_grad}
    terms = random_terms(stock, seed=5)
    learner.learn([terms], lr=1e-2)
    assert learner.take_metrics()["kl"] < 1e-9
    learner.learn([terms], lr=1e-2)
    assert learner.take_metrics()["kl"] > 1e-3
    assert all(torch.equal(w, learner.policy.model.get_parameter(name)) for name, w in frozen.items())


def test_a_tree_that_fits_is_packed_with_each_position_once(model_folder):
    terms = [Term(t.segment, 1.0, 1.0) for t in random_terms(tiny.stock_model(model_folder()), seed=6)]
    learner = make_learner(model_folder())
    learner.accumulate(terms)
    assert learner._ledger["tokens/learner"] == tiny.trie_size([term.segment for term in terms])


@pytest.mark.parametrize("kernels", ["fused", "torch"])
@pytest.mark.parametrize(("prompt", "is_whole"), [(500, True), (20, False)])
def test_a_tree_above_the_budget_is_recomputed_where_its_prompt_would_be_copied_at_more_cost(
    tmp_path, monkeypatch, kernels, prompt, is_whole
):
    monkeypatch.setattr("rollwise.backends.memory.GIB", 1)  # the budget is then its least, 512 tokens
    folder = tiny.save_model("qwen3_5_text", tmp_path, num_hidden_layers=8, layer_types=None)
    rng = np.random.default_rng(0)
    roots = [Segment(tiny.random_tokens(rng, prompt)) for _ in range(2)]
    answers = [Segment(tiny.random_tokens(rng, 100), root, Author.POLICY) for root in roots for _ in range(6)]
    for answer in answers:
        answer.logprobs = np.zeros(100, np.float32)
    terms = [Term(answer, 1.0, rng.random(), imitated=True) for answer in answers]
    learner, whole = make_learner(folder, kernels=kernels), make_learner(folder, kernels=kernels, batch_tokens=10**6)
    assert tiny.relative_error(tree_gradient(learner, terms), tree_gradient(whole, terms)) < 1e-4
    assert (learner._ledger["tokens/learner"] == tiny.trie_size(answers)) == is_whole
    assert max(batch.size for batch in make_learner(folder, flat=True)._batches(terms)) < 600

    def within_memory(self, *given):
        if len(self.segments) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Pass, "backward", within_memory)
    assert learner.accumulate(terms) and (learner.budget == 512 or not is_whole)


def test_attention_work_grows_linearly_with_the_group():
    def mask_entries(group):
        rng = np.random.default_rng(0)
        root = Segment(tiny.random_tokens(rng, 100))
        terms = [Term(Segment(tiny.random_tokens(rng, 100), root, Author.POLICY), 1, 1) for _ in range(group)]
        (batch,) = micro_batches(terms, 10**6)
        packed = Packed([term.segment for term in batch.terms], torch.device("cpu"))
        return sum(mask.numel() for mask in packed._build_masks(None, torch.float32))

    assert mask_entries(160) < 11 * mask_entries(16)


def test_without_any_advantage_the_optimiser_does_not_step(model_folder):
    learner = make_learner(model_folder())
    terms = random_terms(tiny.stock_model(model_folder()), seed=0)
    learner.learn([terms], lr=1e-3)  # leaves momentum behind
    before = [weight.clone() for weight in learner.policy.model.parameters()]
    learner.learn([[Term(term.segment, 0.0, term.weight) for term in terms]], lr=1e-3)
    assert learner.policy.version == 1
    assert all(map(torch.equal, before, learner.policy.model.parameters()))


def test_samples_from_other_weights_stop_the_run(model_folder):
    learner = make_learner(model_folder())
    terms = random_terms(tiny.stock_model(model_folder("qwen3")), seed=0)
    with pytest.raises(RollwiseError, match="sampler's log-probs differ"):
        learner.learn([terms], lr=1e-3)
    assert learner.policy.version == 0


def test_in_bfloat16_the_samplers_gap_is_a_capped_weight_and_is_never_clipped(model_folder):
    terms = random_terms(tiny.stock_model(model_folder()), seed=7)
    learner = make_learner(model_folder(), {"mismatch_cap": 1.0, "clip_low": 0.01, "clip_high": 0.01}, dtype="bfloat16")
    for term in terms:
        term.segment.logprobs -= 0.08  # every weight is now at the cap
    expected = tree_gradient(make_learner(model_folder()), random_terms(tiny.stock_model(model_folder()), seed=7))
    assert tiny.relative_error(tree_gradient(learner, terms), expected) < 0.08
    learner.learn([terms, terms], lr=0.0)
    assert learner.policy.version == 2 and learner.take_metrics()["clip_ratio/region_mean"] == 0
    assert all(weight.dtype == torch.float32 for weight in learner.policy.model.parameters())


def test_a_non_finite_gradient_skips_the_update_and_says_so(model_folder, caplog):
    learner = make_learner(model_folder())
    term = random_terms(tiny.stock_model(model_folder()), seed=0)[0]
    learner.learn([[Term(term.segment, float("inf"), 1.0)]], lr=1e-3)
    assert learner.policy.version == 0 and learner.take_metrics()["updates/non_finite"] == 1
    assert "not finite" in caplog.text
    with pytest.raises(RollwiseError, match="10 updates in a row"):
        learner.learn([[Term(term.segment, float("inf"), 1.0)]] * 9, lr=1e-3)
    assert all(weight.isfinite().all() for weight in learner.policy.model.parameters())


@pytest.mark.parametrize("room", [300, 0])
def test_running_out_of_memory_retries_with_a_smaller_budget(model_folder, monkeypatch, caplog, room):
    stock, learner = tiny.stock_model(model_folder()), make_learner(model_folder())
    terms, backward = random_terms(stock, seed=2), Pass.backward

    def cramped(self, *given):
        backward(self, *given)  # so that a partial gradient is left behind
        if tiny.trie_size(self.segments) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Pass, "backward", cramped)
    if room:
        assert tiny.relative_error(tree_gradient(learner, terms), flat_gradient(stock, terms)) < 1e-4
        assert "tries again" in caplog.text
    else:
        with pytest.raises(RollwiseError, match="single answer"):
            learner.accumulate(terms)
