"""The stock model on plain sequences. It shares nothing and serves any model, and the others are checked against it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from rollwise.backends.base import Balance, PassInputs, Policy, Prefix
from rollwise.backends.memory import Extent
from rollwise.backends.sampling import Draft
from rollwise.backends.stock.recomputing import recomputing
from rollwise.backends.tolerances import BY_DTYPE, Tolerance
from rollwise.models.head import Loss
from rollwise.models.vision import stock_inputs
from rollwise.tree import Segment, Tokens


@dataclass(frozen=True)
class Flat:
    name = "torch"
    shared_prefix = None
    computes_weight_gradients = False

    def logits(self, policy: Policy, segment: Segment) -> Tensor:
        return policy.flat_logits(_on_device(policy, segment.inputs), len(segment.inputs), segment)

    @torch.no_grad()
    def logprobs(self, policy: Policy, inputs: PassInputs) -> Tensor:
        return torch.cat([logprobs for logprobs, _, _ in _sequences(policy, inputs, None)])

    def backward(
        self,
        policy: Policy,
        inputs: PassInputs,
        loss: Loss,
        prefix: Prefix | None = None,
        balance: Balance | None = None,
    ) -> None:
        for logprobs, part, router_losses in _sequences(policy, inputs, balance):
            sum(router_losses, loss(logprobs, part)).backward()

    def recomputing(self, policy: Policy, extent: Extent) -> AbstractContextManager[None]:
        return recomputing(policy.model, extent)

    def runner(self, policy: Policy) -> None:
        """It samples by `generate`."""

    def tolerance(self, policy: Policy) -> Tolerance:
        return BY_DTYPE[policy.dtype]

    def finer(self, policy: Policy) -> None:
        """It is the reference, and has no fault to find."""


@torch.no_grad()
def generate(
    policy: Policy, parent: Segment, rows: Sequence[Draft], most_tokens: int, advance: Callable[[Tensor], None]
) -> None:
    """Run the model's `generate`, which knows its cache, for children of one segment until all have finished.

    `advance` gets each step's logits, and sets the rows' `last` tokens.
    """

    def force_drawn_tokens(_: Tensor, logits: Tensor) -> Tensor:
        advance(logits)
        forced = torch.full_like(logits, -math.inf)
        forced[range(len(rows)), [row.last for row in rows]] = 0
        return forced

    def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return ids.new_full((len(rows),), all(row.segment.finish for row in rows), dtype=torch.bool)

    model = policy.model
    prefix = _on_device(policy, parent.sequence()).repeat(len(rows), 1)
    own = model.generation_config
    model.generation_config = GenerationConfig()  # no default may apply
    try:
        with policy.autocast():
            model.generate(
                prefix,
                attention_mask=torch.ones_like(prefix),
                **stock_inputs(parent.path()[0], len(rows), prefix.shape[1], prefix.device),
                **policy.without_routers,
                do_sample=False,
                max_new_tokens=most_tokens,
                logits_processor=LogitsProcessorList([force_drawn_tokens]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
    finally:
        model.generation_config = own


def _sequences(
    policy: Policy, inputs: PassInputs, balance: Balance | None
) -> Iterator[tuple[Tensor, slice, list[Tensor]]]:
    """One forward pass for each chain: the log-probs, their place among the targets, and any router losses."""
    targets = inputs.targets
    start = 0
    for chain in _chains(inputs.segments):
        *_, last = chain.values()
        tokens = _on_device(policy, last.sequence()[:-1])
        inputs.ledger.add("tokens/learner", len(tokens))
        count = sum(len(segment.tokens) for segment in chain.values())
        part = slice(start, start + count)
        start += count
        routers: list[Tensor] = []
        logits = policy.flat_logits(tokens, count, last.path()[0], routers if balance else None)
        losses = []
        if balance:
            losses = [balance(place, [each[: own.end - 1] for each in routers]) for place, own in chain.items()]
        yield targets.pick(targets.logprobs(logits, part), part), part, losses


def _chains(segments: Sequence[Segment]) -> list[dict[int, Segment]]:
    """Runs of segments, by their places, in which each continues the one before."""
    chains: list[dict[int, Segment]] = []
    for place, segment in enumerate(segments):
        if not place or segment.parent is not segments[place - 1]:
            chains.append({})
        chains[-1][place] = segment
    return chains


def _on_device(policy: Policy, tokens: Tokens) -> Tensor:
    return torch.from_numpy(tokens).long().to(policy.device)
