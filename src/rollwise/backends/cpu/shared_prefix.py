"""A prefix that all micro-batches of an update share goes through the model once, forward and backward."""

import torch
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.stock.attention import Layer, Plan
from rollwise.backends.stock.backend import Stock
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.runs import TreeScans
from rollwise.backends.stock.scans import Hybrid, Scan
from rollwise.tree import Segment

# By a layer's kind and place: its [2, tokens, kv_heads, dim] keys and values, or the last state of its scan.
States = dict[tuple[type, int], Tensor]


class SharedPrefix:
    """The micro-batches read its layers' states, and add up their gradients. `backward` then passes those on."""

    def __init__(self, backend: Stock, policy: Policy, root: Segment, length: int) -> None:
        self.length = length
        packed = Packed([Segment(root.tokens[: length + 1])], policy.device)
        recorder = _Recorder(backend.plan(policy, packed))
        backend.forward(policy, packed.tokens, packed.positions, Hybrid(recorder, recorder), head=lambda hidden: hidden)
        self._computed = recorder.states
        self._read = {layer: state.detach().requires_grad_() for layer, state in self._computed.items()}

    def before(self, plan: Plan) -> Plan:
        continuing = _Continuing(plan, self._read)
        return Hybrid(continuing, continuing)

    def backward(self) -> None:
        needed = [layer for layer, state in self._computed.items() if state.requires_grad]
        gradients = [self._read[layer].grad for layer in needed]
        torch.autograd.backward([self._computed[layer] for layer in needed], gradients)


class _Recorder:
    """It keeps a layer's first result, since the backward pass may compute the layer again."""

    def __init__(self, plan: Plan) -> None:
        self.runs = plan.runs
        self.states: States = {}
        self._plan = plan

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self.states.setdefault((Layer, layer.index), torch.stack([key, value]))
        return self._plan.attend(query, key, value, layer)

    def scan(self, layer: Scan) -> Tensor:
        out, state = _scan_after(self._plan, layer, None)
        self.states.setdefault((type(layer), layer.index), state)
        return out


class _Continuing:
    def __init__(self, plan: Plan, earlier: States) -> None:
        self.runs = plan.runs
        self._plan = plan
        self._earlier = earlier

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = self._earlier[Layer, layer.index]
        return self._plan.attend(query, torch.cat([keys, key]), torch.cat([values, value]), layer)

    def scan(self, layer: Scan) -> Tensor:
        return _scan_after(self._plan, layer, self._earlier[type(layer), layer.index])[0]


def _scan_after(plan: Plan, layer: Scan, state: Tensor | None) -> tuple[Tensor, Tensor]:
    assert isinstance(plan, Hybrid) and isinstance(plan.scans, TreeScans)
    return plan.scans.runs.after(layer, state)
