"""The loss of one micro-batch: the objective of each token, under its importance weight, with the KL term."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from rollwise.errors import RollwiseError
from rollwise.learner.objective import Objective, TokenBatch, clipped_surrogate
from rollwise.learner.settings import LossSettings


@dataclass(frozen=True)
class PolicyLoss:
    """Every tensor has one entry for each trained token. Sums for the metrics are added to `sums`."""

    settings: LossSettings
    objective: Objective
    advantages: Tensor
    weights: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor
    """The log-probs in the ratio's denominator."""
    on_policy: Tensor
    """Whether a token was drawn from today's weights, so that the learner's own log-prob is `old_logprobs`."""
    imitated: Tensor
    replayed: Tensor
    reference: Tensor | None
    mismatched: bool
    """Whether the sampler's log-probs differ from the learner's by more than float32 rounding."""
    sums: Counter[str]
    answer_log_ratios: Tensor | None = None
    """Under `loss.ratio`, that of each token's whole answer."""

    def __call__(self, logprobs: Tensor, part: slice | Tensor) -> Tensor:
        settings = self.settings
        advantages = self.advantages[part]
        on_policy = self.on_policy[part]
        old_logprobs = torch.where(on_policy | self.imitated[part], logprobs.detach(), self.old_logprobs[part])
        if self.answer_log_ratios is None:
            log_ratio = logprobs - old_logprobs
        else:  # the answer's value with the token's gradient: summed over an answer, that is its ratio's gradient
            log_ratio = self.answer_log_ratios[part] + (logprobs - logprobs.detach())
        ratio = log_ratio.clamp(-20, 20).exp()

        tokens = TokenBatch(logprobs, old_logprobs, ratio, advantages)
        loss = self.objective(tokens)
        if not isinstance(loss, Tensor) or loss.shape != logprobs.shape or not loss.requires_grad:
            raise RollwiseError("A method's loss must be a tensor with a value for each token, and with a gradient.")
        with torch.no_grad():
            clipped = clipped_surrogate(tokens, settings) != -advantages * ratio

        mismatch = (old_logprobs - self.sampler_logprobs[part]).masked_fill(self.imitated[part], 0)
        if self.mismatched:
            loss = loss * mismatch.exp().clamp(max=settings.mismatch_cap)

        kl = torch.zeros_like(loss)
        if self.reference is not None:
            distance = (self.reference[part] - logprobs).clamp(-20, 20)
            kl = distance.exp() - distance - 1
        loss = (loss + settings.kl * kl) * self.weights[part]

        replayed = self.replayed[part]
        sums = {
            "loss": loss,
            "kl": kl,
            "clipped": clipped,
            "current": on_policy,
            "gap": mismatch.abs() * on_policy,
            "replayed/ratio": ratio * replayed,
            "replayed/clipped": clipped & replayed,
        }
        totals = torch.stack([values.detach().float().sum() for values in sums.values()])
        self.sums.update(dict(zip(sums, totals.tolist(), strict=True)))
        return loss.sum()
