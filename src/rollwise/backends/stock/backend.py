"""The stock model on packed trees. Others replace its plan of attention, its runner or its whole forward pass."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from rollwise.backends.base import Balance, PassInputs, Policy, Prefix
from rollwise.backends.kv_cache import Layers
from rollwise.backends.memory import Extent
from rollwise.backends.stock.attention import Plan
from rollwise.backends.stock.distinct import Distinct
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.recomputing import forwards, recomputing
from rollwise.backends.stock.runner import StockRunner
from rollwise.backends.stock.runs import Runs, TreeScans, runs_in
from rollwise.backends.stock.scans import Hybrid
from rollwise.backends.tolerances import BY_DTYPE, FLOAT32, TF32, Tolerance
from rollwise.models.head import Head, Loss
from rollwise.tree import Segment

OnHidden = Callable[[Tensor], Tensor]  # of [tokens, hidden] final states


@dataclasses.dataclass(frozen=True)
class Stock:
    layers: Layers
    name: str = "torch"

    computes_weight_gradients = False

    @property
    def shared_prefix(self) -> Callable[[Policy, Segment, int], Prefix] | None:
        return None

    def logits(self, policy: Policy, segment: Segment) -> Tensor:
        packed = Packed([segment], policy.device)
        return self.forward(policy, packed.tokens, packed.positions, self.plan(policy, packed))

    @torch.no_grad()
    def logprobs(self, policy: Policy, inputs: PassInputs) -> Tensor:
        packed = Packed(inputs.segments, policy.device)
        distinct = Distinct(packed, inputs.segments, inputs.targets)
        inputs.ledger.add("tokens/learner", len(packed.tokens))

        def head(hidden: Tensor) -> Tensor:
            return self.head(policy).logprobs(hidden[distinct.rows], distinct.targets)

        return distinct.spread(self.forward(policy, packed.tokens, packed.positions, self.plan(policy, packed), head))

    def backward(
        self,
        policy: Policy,
        inputs: PassInputs,
        loss: Loss,
        prefix: Prefix | None = None,
        balance: Balance | None = None,
    ) -> None:
        packed = Packed(inputs.segments, policy.device, prefix.length if prefix else 0)
        distinct = Distinct(packed, inputs.segments, inputs.targets)
        inputs.ledger.add("tokens/learner", len(packed.tokens))
        plan = self.plan(policy, packed)
        if prefix:
            plan = prefix.before(plan)

        def head(hidden: Tensor) -> Tensor:
            return self.head(policy).loss(hidden[distinct.rows], distinct.targets, distinct.summed(loss))

        routers: list[Tensor] = []
        total = self.forward(policy, packed.tokens, packed.positions, plan, head, routers=routers if balance else None)
        if balance:
            for place, segment in enumerate(inputs.segments):
                path = torch.from_numpy(packed.paths[segment]).to(policy.device)
                total = total + balance(place, [logits[path] for logits in routers])
        total.backward()

    def recomputing(self, policy: Policy, extent: Extent) -> AbstractContextManager[None]:
        return recomputing(policy.model, extent)

    def runner(self, policy: Policy) -> StockRunner:
        return StockRunner(self, policy)

    def tolerance(self, policy: Policy) -> Tolerance:
        return FLOAT32 if policy.dtype == torch.float32 else BY_DTYPE[policy.dtype].or_given(policy.settings)

    def finer(self, policy: Policy) -> tuple[Policy, Tolerance] | None:
        if policy.dtype == torch.float32 or any(weight.dtype != torch.float32 for weight in policy.model.parameters()):
            return None
        return dataclasses.replace(policy, dtype=torch.float32), TF32

    def head(self, policy: Policy) -> Head:
        return policy.head

    def plan(self, policy: Policy, packed: Packed) -> Plan:
        attention = self.attention(policy, packed)
        if not self.layers.states:
            return attention
        return Hybrid(attention, TreeScans(self.runs(policy, *runs_in(packed.subtree_ends))))

    def attention(self, policy: Policy, packed: Packed) -> Plan:
        """How it attends over a packed row."""
        return packed

    def runs(self, policy: Policy, lengths: Sequence[int], sources: Sequence[int], targets: Sequence[int]) -> Runs:
        """How it scans a row, in the sampler too."""
        return Runs(lengths, sources, targets, policy.device)

    def forward(
        self,
        policy: Policy,
        tokens: Tensor,
        positions: Tensor,
        plan: Plan,
        head: OnHidden | None = None,
        twin: Any = None,
        routers: list[Tensor] | None = None,
    ) -> Tensor:
        """The logits of one row of tokens; or what `head` makes of its final states.

        `head` runs in the place of the model's own, inside its forward pass and its hooks. `twin` is a
        runner's version of the model. `routers` receives each layer's router logits.
        """
        model = policy.model if twin is None else twin
        results = []

        def divert(hidden: Tensor) -> Tensor:
            assert head is not None
            results.append(head(hidden.squeeze(0)))
            return hidden.new_empty(*hidden.shape[:-1], 0)

        with policy.autocast(), forwards({model.get_output_embeddings(): divert} if head else {}):
            inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
            if policy.vision:
                inputs = policy.vision.inputs(tokens, positions, plan.runs, policy.version)
            output = policy.call(model, routers, **inputs, tree_plan=plan)
        return results[0] if head else output.logits[0]
