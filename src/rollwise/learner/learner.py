"""The learner turns lists of terms into optimiser steps."""

import copy
import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.base import Policy, Prefix
from rollwise.backends.flat import Flat
from rollwise.backends.memory import batch_tokens, extent, recomputed_tokens
from rollwise.backends.stock.recomputing import recomputable
from rollwise.errors import RollwiseError
from rollwise.learner.loss import PolicyLoss
from rollwise.learner.objective import Objective, clipped_surrogate
from rollwise.learner.optimizer import Optimizer
from rollwise.learner.packing import MicroBatch, cheapest_split, micro_batches, prefix_length
from rollwise.learner.passes import Pass
from rollwise.learner.rate import Movement, Rate, RateControl, token_kl
from rollwise.learner.ratios import answer_log_ratios, whole_answers
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.head import Loss
from rollwise.models.memory import Machine
from rollwise.models.routers import RouterLogits, RouterLoss
from rollwise.models.truncation import Truncation
from rollwise.tree import Origin, Segment, Term, is_nonzero

log = logging.getLogger(__name__)

_MOST_SKIPPED = 10


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


class Learner:
    def __init__(
        self,
        policy: Policy,
        loss: LossSettings,
        optim: OptimSettings,
        truncation: Truncation,
        ledger: Ledger,
        remote: bool = False,
        reference: Policy | None = None,
        objective: Objective | None = None,
    ) -> None:
        """`remote` says that another engine samples, whose rounding and precision are its own."""
        self.policy = policy
        boosted = policy.last_norm() if optim.norm_boost != 1 else []
        if optim.norm_boost != 1 and not boosted:
            log.warning("optim.norm_boost will have no effect: no last norm is trained, as is so with LoRA.")
        self.optimizer = Optimizer(policy.trainable(), optim, boosted, policy.dtype)
        self.rate = RateControl(policy)
        machine = Machine.here(policy.settings, policy.model.config)
        self.budget = batch_tokens(policy.settings, policy.model.config, machine)
        may_pay = not isinstance(policy.backend, Flat) and bool(recomputable(policy.model))
        self._recomputed_budget = recomputed_tokens(policy.settings, policy.model.config, machine) if may_pay else 0
        self._loss = loss
        self._router_loss = RouterLoss.of(policy.model, loss.router_aux)
        self._objective = objective or functools.partial(clipped_surrogate, settings=loss)
        self._truncation = truncation
        self._ledger = ledger
        self._remote = remote
        self._first_version = policy.version
        self._reference = reference or policy  # with LoRA, the same model with its adapter switched off
        if loss.kl and policy.adapter is None and reference is None:
            self._reference = dataclasses.replace(policy, model=copy.deepcopy(policy.model).requires_grad_(False))
        self._skipped = 0  # updates in a row
        self._own_logprobs: dict[Segment, Tensor] = {}
        self._before_update: dict[Segment, Tensor] | None = None  # log-probs, in an update that is measured
        self._sums: Counter[str] = Counter()

    def learn(
        self, updates: Sequence[Sequence[Term]], lr: Rate, before_change: Callable[[], None] = lambda: None
    ) -> None:
        """Take one optimiser step for each list of terms. `before_change` runs before weights move."""
        self._first_version = self.policy.version
        try:
            with self._ledger.timed("learn"):
                if self._mismatched:
                    self._note_own_logprobs([term for terms in updates[1:] for term in self.needed(terms)])
                for terms in updates:
                    self._update(terms, lr, before_change)
        finally:
            self.optimizer.clear()
            self._own_logprobs.clear()
            self._before_update = None

    def _update(self, terms: Sequence[Term], lr: Rate, before_change: Callable[[], None]) -> None:
        self._sums["updates"] += 1
        self._before_update = {} if self.rate.is_due(lr) else None
        if self.accumulate(terms) and self._step(self.rate.of(lr), before_change):
            self.rate.observe(lr, self._movement(terms))

    def _movement(self, terms: Sequence[Term]) -> Movement | None:
        """How far the update has moved the policy on the answers that drove it, if it is measured."""
        if self._before_update is None:
            return None
        self.optimizer.clear()
        driving = {term.segment: term for term in terms if term.weight and is_nonzero(term.advantage)}
        after_update: dict[Segment, Tensor] = {}
        for _, run in self._passes(list(driving.values())):
            after_update |= run.by_segment(self.policy)
        sums = torch.zeros(3, device=self.policy.device)
        if driving:
            before = torch.cat([self._before_update[segment] for segment in driving])
            after = torch.cat([after_update[segment] for segment in driving])
            sums += torch.stack([token_kl(before, after), -before, torch.ones_like(before)]).sum(1)
        kl, surprise, tokens = self._over_ranks(sums).tolist()
        if not tokens or not math.isfinite(kl):
            return None
        self._sums.update({"moved": kl / tokens, "measured": 1})
        return Movement(kl / tokens, surprise / tokens)

    def _over_ranks(self, sums: Tensor) -> Tensor:
        return sums

    def accumulate(self, terms: Sequence[Term]) -> bool:
        """Set the weights' gradient to that of the terms' loss. False if there is none to take."""
        terms = self.needed(terms)
        if not self._most(len(terms)):
            return False
        while True:
            sums = self._scaled_gradient(terms)
            if self.optimizer.unscale():
                self._account(terms, sums)
                return True

    def _most(self, count: int) -> int:
        """Of any rank."""
        return count

    def _scaled_gradient(self, terms: Sequence[Term]) -> Counter[str]:
        """Returns the sums for the metrics."""
        while True:
            self.optimizer.clear()
            try:
                return self._backward(terms)
            except (RuntimeError, MemoryError) as error:
                self._shrink_budget(error, terms)

    def take_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""
        sums = self._sums
        self._sums = Counter()
        means = {
            "loss": ("loss", "updates"),
            "grad_norm": ("grad_norm", "steps"),
            "updates/kl": ("moved", "measured"),
            "clip_ratio/region_mean": ("clipped", "tokens"),
            "sampling/sampling_logp_difference/mean": ("gap", "current"),
            "aux_loss": ("aux_loss", "aux_tokens"),
            "replay/age": ("replayed/age", "replayed"),
            "replay/ratio": ("replayed/ratio", "replayed"),
            "replay/clipped": ("replayed/clipped", "replayed"),
        } | ({"kl": ("kl", "tokens")} if self._loss.kl else {})
        metrics = {name: sums[total] / sums[count] for name, (total, count) in means.items() if sums[count]}
        return (
            {"loss": 0, "grad_norm": 0}
            | metrics
            | self.rate.metrics()
            | {"updates/taken": sums["steps"], "updates/non_finite": sums["non_finite"]}
        )

    def needed(self, terms: Sequence[Term]) -> list[Term]:
        """A term without advantage has no gradient but the KL's and the router's. The others' weights count it."""
        is_regularised = self._loss.kl or self._router_loss
        units = self.inseparable(terms)
        units = [unit for unit in units if any(t.weight and (is_nonzero(t.advantage) or is_regularised) for t in unit)]
        return [term for unit in units for term in unit]

    def inseparable(self, terms: Sequence[Term]) -> list[list[Term]]:
        """The terms that share a ratio, and must therefore go to one learner together."""
        return [[term] for term in terms] if self._loss.ratio == "token" else whole_answers(terms)

    @property
    def _mismatched(self) -> bool:
        return self._remote or self.policy.backend.tolerance(self.policy).is_coarse

    def _is_current(self, term: Term) -> bool:
        """Whether the ratio starts from today's weights, so that all of the sampler's gap is a weight.

        A server that samples ahead is one step behind. The weights that it had are gone, so that step is part
        of the gap.
        """
        segment = term.segment
        version = self.policy.version
        ahead = self._remote and segment.origin is not Origin.REPLAYED and version == self._first_version
        return not term.imitated and (segment.version == version or ahead)

    def _batches(self, terms: Sequence[Term], known: int = 0) -> Iterator[MicroBatch]:
        """The activations of a known prefix take their share of the budget, unless they are recomputed."""
        is_kept = 2 * known <= self.budget
        budget = self.budget - known if is_kept else self.budget
        return iter(cheapest_split(terms, budget, self._recomputed_budget * budget // self.budget, known))

    def _passes(self, terms: Sequence[Term], known: int = 0) -> Iterator[tuple[MicroBatch, Pass]]:
        for batch in self._batches(terms, known):
            yield batch, Pass(batch, self.policy.device, self._truncation, self._ledger)

    def _note_own_logprobs(self, terms: Sequence[Term]) -> None:
        """Later updates need the learner's log-probs from before the first, apart from the sampler's."""
        fresh = {term.segment: term for term in terms if self._is_current(term)}
        for _, run in self._passes(list(fresh.values())):
            self._own_logprobs |= run.by_segment(self.policy)

    def _answer_log_ratios(self, terms: Sequence[Term]) -> dict[Segment, float]:
        """Of the answers whose ratio is not 1 by construction."""
        stale = [term for term in terms if not term.imitated and not self._is_current(term)]
        moved = {}
        for _, run in self._passes(stale):
            for segment, logprobs in run.by_segment(self.policy).items():
                before = self._own_logprobs.get(segment, torch.from_numpy(segment.logprobs))
                moved[segment] = float((logprobs.cpu() - before.cpu()).sum())
        return answer_log_ratios(stale, moved, mean=self._loss.ratio == "sequence")

    def _backward(self, terms: Sequence[Term]) -> Counter[str]:
        sums: Counter[str] = Counter()
        policy = self.policy
        ratios = None if self._loss.ratio == "token" else self._answer_log_ratios(terms)
        prefix = self._shared_prefix(terms)
        for batch, run in self._passes(terms, prefix.length if prefix else 0):
            sampled = torch.from_numpy(np.concatenate([s.logprobs for s in run.segments])).to(policy.device)
            before = sampled
            if self._own_logprobs:
                before = torch.cat(list(map(self._own_logprobs.get, run.segments, sampled.split(run.lengths))))
            loss = PolicyLoss(
                self._loss,
                self._objective,
                advantages=run.spread([term.advantage for term in batch.terms]),
                weights=run.spread([term.weight for term in batch.terms]),
                sampler_logprobs=sampled,
                old_logprobs=before,
                on_policy=run.spread([self._is_current(term) for term in batch.terms]).bool(),
                imitated=run.spread([term.imitated for term in batch.terms]).bool(),
                replayed=run.spread([s.origin is Origin.REPLAYED for s in run.segments]).bool(),
                reference=self._reference_logprobs(run) if self._loss.kl else None,
                mismatched=self._mismatched,
                sums=sums,
                answer_log_ratios=None if ratios is None else run.spread([ratios.get(s, 0.0) for s in run.segments]),
            )
            balance = functools.partial(self._balance, batch.terms, sums) if self._router_loss else None
            with self._recomputing(batch.size):
                run.backward(policy, self._scaled(self._noting_logprobs(run, loss)), prefix, balance)
        if prefix:
            prefix.backward()
        if sums["current"]:
            self._guard(terms, sums["gap"] / sums["current"], sums["current"])
        return sums

    def _scaled(self, loss: Loss) -> Loss:
        """The head takes its gradient during the forward pass, so the scale has to be inside the loss."""
        return lambda logprobs, part: self.optimizer.scaled(loss(logprobs, part))

    def _noting_logprobs(self, run: Pass, loss: Loss) -> Loss:
        """The loss sees the log-probs before the update, so measuring that takes only one more forward pass."""
        if self._before_update is None:
            return loss
        noted = torch.zeros(sum(run.lengths), device=self.policy.device)
        self._before_update.update(zip(run.segments, noted.split(run.lengths), strict=True))

        def noting(logprobs: Tensor, part: slice | Tensor) -> Tensor:
            noted[part] = logprobs.detach()
            return loss(logprobs, part)

        return noting

    def _balance(self, terms: Sequence[Term], sums: Counter[str], place: int, logits: RouterLogits) -> Tensor:
        """Each trained token carries the router loss of its own sequence, so micro-batches cannot change it."""
        assert self._router_loss is not None
        term = terms[place]
        tokens = len(term.segment.tokens)
        imbalance = self._router_loss(logits)
        loss = self._router_loss.weight * term.weight * tokens * imbalance
        if term.weight:  # an idle rank's term has none
            sums.update({"loss": loss.item(), "aux_loss": tokens * imbalance.item(), "aux_tokens": tokens})
        return self.optimizer.scaled(loss)

    def _shared_prefix(self, terms: Sequence[Term]) -> Prefix | None:
        """Within one micro-batch, packing alone computes a prefix once."""
        compute = self.policy.backend.shared_prefix
        if not (compute and terms):
            return None
        length = prefix_length(terms)
        if not length or len(list(micro_batches(terms, self.budget))) == 1:
            return None
        self._ledger.add("tokens/learner", length)
        self._ledger.add("tokens/backward", length)
        with self._recomputing(2 * length):  # its activations stay beside those of a whole micro-batch
            return compute(self.policy, terms[0].segment.path()[0], length)

    def _recomputing(self, tokens: int) -> AbstractContextManager[None]:
        policy = self.policy
        return policy.backend.recomputing(policy, extent(policy.settings, policy.device.type, tokens, self.budget))

    def _reference_logprobs(self, run: Pass) -> Tensor:
        if self.policy.adapter is None:
            self._reference.backend = self.policy.backend  # a resumed run goes back to its own kernels
            return run.logprobs(self._reference)
        with self.policy.adapter.disable_adapter():
            return run.logprobs(self.policy)

    def _guard(self, terms: Sequence[Term], mismatch: float, tokens: float) -> None:
        stale = any(self._is_current(term) and term.segment.version != self.policy.version for term in terms)
        usual = self.policy.backend.tolerance(self.policy).of_samples(tokens, remote=self._remote, stale=stale)
        if mismatch > (self.policy.settings.largest_gap or usual):
            remedy = "Check the servers." if self._remote else "engine.flat takes the stock path instead."
            remedy = "One step may have moved the model that far: lower lr, or unset vllm.ahead." if stale else remedy
            raise RollwiseError(
                f"The sampler's log-probs differ from the learner's by {mismatch:.2g} on average, so the answers "
                f"do not come from the model that is being trained. {remedy} To accept that, raise engine.largest_gap."
            )

    def _account(self, terms: Sequence[Term], sums: Counter[str]) -> None:
        for segment in (term.segment for term in terms):
            sums["tokens"] += len(segment.tokens)
            if segment.origin is Origin.REPLAYED:
                sums["replayed"] += len(segment.tokens)
                sums["replayed/age"] += len(segment.tokens) * (self.policy.version - segment.version)
        self._ledger.add("tokens/trained", sums["tokens"])
        self._ledger.add("tokens/replayed", sums["replayed"])
        self._sums.update(sums)

    def _step(self, lr: float, before_change: Callable[[], None]) -> bool:
        """Whether the weights have changed."""
        norm = self.optimizer.clip()
        if not math.isfinite(norm):
            self._skipped += 1
            if self._skipped >= _MOST_SKIPPED:
                precision = " Or set engine.dtype to float32." if self.policy.dtype == torch.float16 else ""
                raise RollwiseError(
                    f"The gradient was not finite in {self._skipped} updates in a row, so nothing is being learned. "
                    f"Lower lr, or check the rewards and the method's loss.{precision}"
                )
            log.warning("The gradient is not finite, so this update is skipped.")
            self._sums["non_finite"] += 1
            return False
        if norm:
            self._skipped = 0
            before_change()
            self.optimizer.step(lr)
            self.policy.version += 1
            self._sums.update({"steps": 1, "grad_norm": norm})
        return bool(norm)

    def _shrink_budget(self, error: Exception, terms: Sequence[Term]) -> None:
        """After running out of memory, keep to the budget, and next time halve it. Any other error is raised."""
        if not is_out_of_memory(error):
            raise error
        if self._recomputed_budget:
            self._recomputed_budget = 0
            return
        if 2 * self.budget < min(term.segment.end for term in terms) or self.budget == 1:
            raise RollwiseError(
                "The learner runs out of memory on a single answer. Lower max_tokens, train with lora.rank, "
                "or leave engine.checkpointing at auto."
            ) from error
        self.budget = max(1, min(self.budget, max(b.size for b in micro_batches(terms, self.budget))) // 2)
        log.warning("The learner ran out of memory, and tries again with engine.batch_tokens %d.", self.budget)
