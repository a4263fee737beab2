"""Capturing a decode step as CUDA graphs, which replay its kernels without any Python."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

Replay = Callable[[], Tensor]

_FEWEST_ROWS = 8


def batch_sizes(max_rows: int) -> list[int]:
    """Powers of two. A spare row reads no pages, and a matmul takes about as long as reading its weights."""
    return sorted({min(max_rows, _FEWEST_ROWS << doublings) for doublings in range(max_rows.bit_length())})


def addresses(model: nn.Module) -> list[int]:
    """Of all that a graph of the model may read. It is valid as long as they are the same."""
    members = [(*vars(m).values(), *m.parameters(recurse=False), *m.buffers(recurse=False)) for m in model.modules()]
    return [member.data_ptr() for own in members for member in own if isinstance(member, Tensor)]


def capture(step: Callable[[int], Tensor], sizes: Sequence[int], device: torch.device) -> dict[int, Replay]:
    """A graph of `step` for each number of rows. On a CPU, under Triton's interpreter, it stays Python."""
    if device.type != "cuda":
        return {rows: functools.partial(step, rows) for rows in sizes}
    gc.collect()  # destroying an earlier graph during a capture would break it
    pool = torch.cuda.graph_pool_handle()
    replays: dict[int, Replay] = {}
    with _own_stream() as stream:
        for rows in sorted(sizes, reverse=True):  # the smaller ones fit into the memory of the largest
            step(rows)  # compiles the kernels
            with _without_waiting():
                step(rows)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                logits = step(rows)
            replays[rows] = functools.partial(_replay, graph, logits)
    return replays


def _replay(graph: torch.cuda.CUDAGraph, logits: Tensor) -> Tensor:
    graph.replay()
    return logits


@contextmanager
def _own_stream() -> Iterator[torch.cuda.Stream]:
    """cuBLAS has a workspace for each stream, which must not go with another model's graphs."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        torch.cuda.synchronize()


@contextmanager
def _without_waiting() -> Iterator[None]:
    """Raises where a model's Python looks at a tensor's values. A capture would too, but may leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
