"""A decode step whose inputs stay at fixed addresses, whatever the cache and the lengths of its rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.base import Policy
from rollwise.backends.cuda.kernels import attention, scans
from rollwise.backends.cuda.reads import Reads, plan_reads
from rollwise.backends.kv_cache import PAGE, KVCache, Layers, PageTables
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.scans import Convolution, Scan
from rollwise.backends.transfer import upload
from rollwise.tree import Segment


class StepInputs:
    """All that changes from one step to the next."""

    def __init__(self, policy: Policy, layers: Layers) -> None:
        device = policy.device
        rows = policy.settings.max_rows
        self.heads: int = policy.model.config.get_text_config().num_attention_heads
        self.most_readers = max(
            1, _lanes(layers, policy.dtype) * min(shape.heads for shape in layers.shapes) // self.heads
        )
        self.tokens = torch.zeros(rows, dtype=torch.int64, device=device)
        self.places = torch.zeros(3, rows, dtype=torch.int64, device=device)
        """Each row's position, the slot for its key and value, and that of its states. An idle row's slots are -1."""
        self.pools = torch.zeros(len(layers.shapes), 2, dtype=torch.int64, device=device)
        self.states = torch.zeros(len(layers.states), 1, dtype=torch.int64, device=device)
        self.tables = torch.zeros(len(Reads._fields) + 2, dtype=torch.int64, device=device)
        self._value_dim = max(shape.value_dim for shape in layers.shapes)
        self._tables: list[Tensor] = []

    def use(self, cache: KVCache) -> None:
        """Point at a new cache, with all rows spare."""
        self.pools.copy_(self._addresses([pool for pools in cache.layers for pool in pools]).view_as(self.pools))
        if cache.states:
            self.states.copy_(self._addresses(cache.states.pools)[:, None])
        self.places[1:] = -1
        self._point_at(plan_reads(cache, [], len(self.tokens), self.most_readers))

    def plan(self, cache: KVCache, paths: PageTables, counts: Sequence[int]) -> Tensor:
        """The `places` of each step in which the rows write the last `counts` tokens of their paths.

        One plan of reads serves all these steps, since a query sees no key after its own position.
        """
        self._point_at(plan_reads(cache, paths, len(self.tokens), self.most_readers))
        places = np.zeros((max(counts), *self.places.shape), np.int64)
        places[:, 1:] = -1
        ahead = np.array(counts) - 1 - np.arange(max(counts))[:, None]  # [steps, rows]: the tokens that follow
        slots, positions = cache.ends(paths)
        earlier = np.array([path[-2:][0] for path in paths])  # the tokens are fewer than a page
        offsets = slots % PAGE - ahead
        slots = np.where(offsets < 0, (earlier + 1) * PAGE + offsets, slots - ahead)
        places[:, 0, : len(paths)] = positions - ahead.clip(min=0)
        places[:, 1, : len(paths)] = np.where(ahead < 0, -1, slots)
        if cache.states:
            places[:, 2, : len(paths)] = np.where(ahead < 0, -1, cache.state_slots(paths))
        return upload(places, self.places.device)

    def step(self, rows: int, segments: Sequence[Segment] = ()) -> "PagedDecode":
        return PagedDecode(self, rows, segments)

    def _point_at(self, reads: Reads) -> None:
        device = self.tables.device
        results = (len(reads.readers), self.heads)
        self._tables = [upload(table.astype(np.int32), device) for table in reads]
        self._tables += [torch.empty(*results, dim, dtype=torch.float32, device=device) for dim in (self._value_dim, 1)]
        self.tables.copy_(self._addresses(self._tables))

    def _addresses(self, tensors: Sequence[Tensor]) -> Tensor:
        return upload(np.array([tensor.data_ptr() for tensor in tensors], np.int64), self.tables.device)


def _lanes(layers: Layers, dtype: torch.dtype) -> int:
    """How many queries read a shared page together: as many as the registers hold. Float32 has no tensor cores."""
    widest = max(shape.key_dim for shape in layers.shapes)
    if dtype == torch.float32 or widest > 256:
        return 16
    return 64 if widest <= 128 else 32


class PagedDecode:
    """The plan of one step for the first `rows` of the inputs."""

    def __init__(self, inputs: StepInputs, rows: int, segments: Sequence[Segment]) -> None:
        self.runs: Sequence[tuple[Segment, int]] = [(segment, 1) for segment in segments]
        self.tokens = inputs.tokens[:rows]
        self.positions, self._slots, self._state_slots = inputs.places[:, :rows]
        self._inputs = inputs
        self._pools = iter(inputs.pools)
        self._states = iter(inputs.states)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        inputs = self._inputs
        if query.shape[1] > inputs.heads:
            raise ValueError(f"a layer has {query.shape[1]} heads, and the configuration says {inputs.heads}")
        pools = next(self._pools)
        attention.store(key, value, self._slots, pools)
        return attention.attend(query, value, self.positions, pools, inputs.tables, layer, inputs.most_readers)

    def scan(self, layer: Scan) -> Tensor:
        if isinstance(layer, Convolution):
            return scans.convolve(layer, self._state_slots, next(self._states))
        return scans.recur(layer, self._state_slots, next(self._states))
