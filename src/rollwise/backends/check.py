"""The start-up check: on one toy tree, a backend must do what the stock model does, forward, decode and backward."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rollwise.backends.base import Backend, PassInputs, Policy, Runner
from rollwise.backends.flat import Flat
from rollwise.backends.kv_cache import Entry, PageTables, spans_of
from rollwise.backends.sampling import Draft, draw_rows
from rollwise.backends.tolerances import Tolerance
from rollwise.ledger import Ledger
from rollwise.models.head import Targets
from rollwise.models.truncation import Truncation
from rollwise.models.vocabulary import unwrapped
from rollwise.tree import Segment, Tokens

_QUESTION = "a baker has 48 rolls, and sells 3/4 of them before noon. how many are left?\n"
_ANSWERS = ("she sells 48 * 3/4 = 36 rolls, so 12 are left.", "48 - 3 = 45")
_TOKENS = 8  # of each random leaf
_ROWS = 4  # of a decode step
_STEPS = 3  # that are decoded of each leaf
_BURST = (5, 2, 4)  # tokens that are drawn freely
_PAGES = 32
_NUDGES = 64
_TEMPERATURES = (1.0, 0.6, 1.5, 0.0)
_DRAW_TOLERANCE = 0.02  # most of it is the CPU's, in the entropy of a large vocabulary


def find_fault(policy: Policy) -> str | None:
    """In what the policy's backend differs from the stock model by more than rounding, if in anything."""
    trials = [(policy, policy.backend.tolerance(policy))]
    if finer := policy.backend.finer(policy):
        trials.insert(0, finer)
    try:
        return next((fault for trial, tolerance in trials for fault in _faults(trial, tolerance)), None)
    except Exception as error:  # there is no telling how an unknown architecture or processor fails
        return cause_of(error)


def cause_of(error: Exception) -> str:
    is_refusal = isinstance(error, NotImplementedError)
    return str(error) if is_refusal else f"a pass failed ({type(error).__name__}: {error})"


def _faults(policy: Policy, tolerance: Tolerance) -> Iterator[str]:
    """Each comparison is written so that a NaN fails it."""
    tree = ToyTree(policy)
    if not (gap := tree.forward_gap()) <= tolerance.forward:
        yield f"its log-probs on a tree differ from the stock model's by {gap:.2g}"
    if not (gap := tree.decode_gap()) <= tolerance.decode:
        yield f"a decode step's log-probs differ from the stock model's by {gap:.2g}"
    if not tree.draws_agree():
        yield "the device draws other tokens than the CPU"
    is_trained = policy.trainable() or policy.settings.shard  # then it is a twin of the policy that is trained
    if is_trained and tolerance.backward is not None:
        explained = tree.backward_error(tolerance.baseline) if tolerance.baseline else 0
        if not (error := tree.backward_error(policy.backend)) <= explained + max(tolerance.backward, explained / 2):
            yield f"a layer's gradient differs from the stock model's by {error:.2g} of its length"


class ToyTree:
    """Siblings at several depths: a layer that mixes tokens wrongly lets one leak into the next.

        root ─┬─ short ─┬─ two leaves           a path on which every key counts
              │         └─ middle ── two leaves
              └─ long ── two leaves             a path that attention reads in more than one part

    Its tokens are random. The gradient is taken on a question with two answers beside it, since the outlier channels
    that 16-bit matmuls round badly appear only in a model's activations on real text.
    """

    def __init__(self, policy: Policy, seed: int = 0) -> None:
        # Any more rows are the run's, so that all its graphs are captured.
        settings = policy.settings.model_copy(update={"max_rows": max(policy.settings.max_rows, _ROWS)})
        self._policy = dataclasses.replace(policy, settings=settings)
        runner = policy.backend.runner(self._policy)
        assert runner is not None
        self._runner: Runner = runner
        rng = np.random.default_rng(seed)

        def grow(parent: Segment | None, length: int) -> Segment:
            return Segment(rng.integers(policy.vocabulary, size=length, dtype=np.int32), parent)

        def fork(parent: Segment) -> list[Segment]:
            return [grow(parent, _TOKENS), grow(parent, _TOKENS)]

        root = grow(None, 1)
        short = grow(root, 2)
        middle = fork(grow(short, 5))
        self._stems = [short, grow(root, runner.tokens_per_read + 1)]
        self._decoded = [leaf for stem in self._stems for leaf in fork(stem)]
        self._leaves = [*middle, *self._decoded]
        question = Segment(self._encode(_QUESTION))
        self._answers = [Segment(self._encode(text), question) for text in _ANSWERS]
        self._expected = self._by_stock(self._leaves)

    def forward_gap(self) -> float:
        """The mean difference in the log-probs of two random siblings, where it is largest."""
        inputs = self._inputs(self._leaves)
        found = self._policy.backend.logprobs(self._policy, inputs)
        gaps = (found - inputs.targets.pick(torch.cat(self._expected))).abs()
        return float(gaps.view(-1, 2 * _TOKENS).mean(1).max())

    def decode_gap(self) -> float:
        """The mean difference over the whole vocabulary, in a few decode steps below the short and the long path.

        If the runner draws several tokens in a row, and their log-probs are further off, it is their gap.
        """
        runner = self._runner
        with runner.session(Ledger(), _PAGES):
            stems = {stem: Entry(stem, None, stem.inputs) for stem in self._stems}  # the root has no inputs
            self._make_room(list(stems.values()), [len(stem.inputs) for stem in self._stems])
            entries = [Entry(leaf, stems[leaf.path()[-2]]) for leaf in self._decoded]
            self._start(entries, list(stems.values()))
            steps = []
            for step in range(_STEPS):
                tokens = [int(leaf.inputs[step]) for leaf in self._decoded]
                pages = self._make_room(entries, [1] * _ROWS)
                steps.append(runner.decode(tokens, self._decoded, pages).float().log_softmax(-1))
            drawn = self._burst(stems[self._stems[-1]]) if runner.stride > 1 else []
        expected = torch.stack([logprobs[:_STEPS] for logprobs in self._expected[-_ROWS:]], dim=1)
        is_possible = expected.isfinite()  # some models rule tokens out
        gaps = [float((torch.stack(steps) - expected)[is_possible].abs().mean())]
        if drawn:
            picked = self._inputs(drawn).targets.pick(torch.cat(self._by_stock(drawn))).cpu().numpy()
            gaps.append(float(np.abs(np.concatenate([segment.logprobs for segment in drawn]) - picked).mean()))
        return float(np.max(gaps))

    def draws_agree(self) -> bool:
        """Whether a runner that draws on the device draws what the CPU does from the same logits and keys."""
        if self._runner.stride == 1:
            return True
        pairs = zip(itertools.pairwise(self._leaves), _TEMPERATURES, strict=False)
        rows = [[Draft(leaf, 0, temperature) for leaf in leaves] for leaves, temperature in pairs]
        logits = 3 * torch.randn(len(rows), self._expected[0].shape[1], generator=torch.Generator().manual_seed(0))
        logits = logits.to(self._policy.dtype)
        found = self._runner.draw(rows, logits.to(self._policy.device), Truncation())
        return np.allclose(found, draw_rows(rows, logits, Truncation()), rtol=0, atol=_DRAW_TOLERANCE)

    @torch.enable_grad()
    def backward_error(self, backend: Backend) -> float:
        """The relative error of the answers' gradient, in the layer where it is largest.

        The stock model's gradient is subtracted in place, so only one whole gradient exists at a time.
        """
        policy = self._policy
        inputs = self._inputs(self._answers)
        with _differentiated(policy) as weights:
            backend.backward(policy, inputs, lambda logprobs, _: logprobs.sum())
            lengths = _gradient_norms(weights)
            with policy.as_stock():
                Flat().backward(policy, inputs, lambda logprobs, _: -logprobs.sum())
            errors = _gradient_norms(weights)
        ratios = [error / lengths[layer] for layer, error in errors.items() if error != 0]
        return float(torch.stack(ratios).max()) if ratios else 0

    def _encode(self, text: str) -> Tokens:
        """A toy tokenizer may know little of the text, and have more tokens than its model."""
        ids = np.array(self._policy.tokenizer.encode(text, add_special_tokens=False), np.int32)
        return np.resize(ids, max(len(ids), 1)) % self._policy.vocabulary

    def _inputs(self, segments: Sequence[Segment]) -> PassInputs:
        device = self._policy.device
        tokens = torch.from_numpy(np.concatenate([segment.tokens for segment in segments])).long().to(device)
        targets = Targets(tokens, torch.ones(len(tokens), device=device), Truncation())
        return PassInputs(segments, targets, Ledger())

    @torch.no_grad()
    def _by_stock(self, segments: Sequence[Segment]) -> list[Tensor]:
        """[tokens, vocabulary] log-probs for each, from its whole sequence."""
        policy = self._policy
        logprobs = []
        with policy.as_stock():
            for segment in segments:
                tokens = torch.from_numpy(segment.sequence()[:-1]).long().to(policy.device)
                logprobs.append(policy.flat_logits(tokens, len(segment.tokens)).float().log_softmax(-1))
        return logprobs

    def _start(self, rows: Sequence[Entry], unread: list[Entry]) -> None:
        for entries in self._runner.cache.to_prefill(rows, unread):
            self._runner.prefill([span for entry in entries for span in spans_of(entry)])

    def _make_room(self, entries: Sequence[Entry], counts: Sequence[int]) -> PageTables:
        for entry, count in zip(entries, counts, strict=True):
            self._runner.cache.append(entry, count)
        return [[page for own in entry.path() for page in own.pages] for entry in entries]

    def _burst(self, stem: Entry) -> list[Segment]:
        """New leaves on the long path, with the tokens and log-probs that the runner drew for them."""
        leaves = [Segment(np.empty(0, np.int32), stem.segment) for _ in _BURST]
        rows = [[Draft(leaf, int(stem.segment.tokens[-1]), temperature=1)] for leaf in leaves]
        entries = [Entry(leaf, stem) for leaf in leaves]
        self._start(entries, [])
        pages = self._make_room(entries, _BURST)
        draws = self._runner.advance(rows, pages, _BURST, Truncation())
        for leaf, drawn in zip(leaves, draws, strict=True):
            leaf.tokens = np.array([token for token, _, _ in drawn], np.int32)
            leaf.logprobs = np.array([logprob for _, logprob, _ in drawn], np.float32)
        return leaves


@contextmanager
def _differentiated(policy: Policy) -> Iterator[Mapping[str, Tensor]]:
    """What the gradient is taken by. Afterwards no weight has one.

    Where autograd gives the weights theirs, the gradient by the embeddings tells as much, and needs no room.
    """
    weights = policy.trainable()
    if policy.backend.computes_weight_gradients:
        try:
            yield weights
        finally:
            policy.model.zero_grad()
        return

    embeddings = policy.model.get_input_embeddings()
    nudges = torch.zeros(_NUDGES, unwrapped(embeddings).embedding_dim, device=policy.device, requires_grad=True)

    def nudge(_: nn.Module, tokens: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        return embedded + nudges[tokens[0] % _NUDGES].to(embedded.dtype)

    try:
        for weight in weights.values():
            weight.requires_grad_(False)
        with embeddings.register_forward_hook(nudge):
            yield {"embeddings": nudges}
    finally:
        for weight in weights.values():
            weight.requires_grad_(True)


def _gradient_norms(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the number of the layer. All weights outside the layers count as one more."""
    norms: dict[str, list[Tensor]] = defaultdict(list)
    for name, weight in weights.items():
        layer = next((part for part in name.split(".") if part.isdecimal()), "")
        norms[layer].append(weight.new_zeros(()) if weight.grad is None else weight.grad.norm())
    return {layer: torch.stack(own).norm() for layer, own in norms.items()}
