"""A prefix that all micro-batches of an update share goes through the model once, forward and backward."""

import torch
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.stock.attention import Layer, Plan
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.packed import Packed
from rollwise.tree import Segment


class SharedPrefix:
    """The micro-batches read its keys and values, and add up their gradients. `backward` then passes those on."""

    def __init__(self, backend: Stock, policy: Policy, root: Segment, length: int) -> None:
        self.length = length
        packed = Packed([Segment(root.tokens[: length + 1])], policy.device)
        recorder = _Recorder(backend.plan(policy, packed))
        backend.forward(policy, packed.tokens, packed.positions, recorder, head=lambda hidden: hidden)
        self._computed = recorder.layers
        self._read = {index: pair.detach().requires_grad_() for index, pair in self._computed.items()}

    def before(self, plan: Plan) -> Plan:
        return _Continuing(plan, self._read)

    def backward(self) -> None:
        needed = [index for index, pair in self._computed.items() if pair.requires_grad]
        gradients = [self._read[index].grad for index in needed]
        torch.autograd.backward([self._computed[index] for index in needed], gradients)


class _Recorder:
    def __init__(self, plan: Plan) -> None:
        self.runs = plan.runs
        self.layers: dict[int, Tensor] = {}  # [2, tokens, kv_heads, dim]
        self._plan = plan

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.layers.setdefault(layer.index, torch.stack([key, value]))  # a layer may be computed again
        return self._plan.attend(query, key, value, layer)


class _Continuing:
    def __init__(self, plan: Plan, earlier: dict[int, Tensor]) -> None:
        self.runs = plan.runs
        self._plan = plan
        self._earlier = earlier

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = self._earlier[layer.index]
        return self._plan.attend(query, torch.cat([keys, key]), torch.cat([values, value]), layer)
