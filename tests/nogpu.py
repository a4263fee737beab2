"""What stands in for a GPU: FlashAttention's contract written out, and CUDA graphs as recordings."""

import dataclasses
import functools
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_BFLOAT16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
HALF = torch.bfloat16 if HAS_BFLOAT16 else torch.float16  # Triton's interpreter cannot multiply bfloat16


def _scores(query, key, query_starts, key_starts, causal, scale, left, right):
    """[heads, queries, keys]. The mask is aligned to a sequence's last key, and a window of `left` keys comes on top
    of the query's own."""
    right = 0 if causal else right
    blocks = []
    for queries, keys in zip(query_starts.diff().tolist(), key_starts.diff().tolist(), strict=True):
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        blocks.append(~(((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))))
    scores = torch.einsum("qhd,khd->hqk", query.float(), _for_each_head(key, query))
    return scores.mul(scale).masked_fill(~torch.block_diag(*blocks), -torch.inf)


def _for_each_head(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1)


def _require(query, key, value, query_starts, key_starts, longest_query, longest_key, dtypes):
    """What `mha_varlen_fwd` and `mha_varlen_bwd` in PyTorch's flash_api.cpp check, or take for granted."""
    assert query.dtype == key.dtype == value.dtype and query.dtype in dtypes
    assert query.dim() == 3 and key.shape == value.shape and key.shape[2] == query.shape[2]
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and query.shape[1] % key.shape[1] == 0
    assert all(x.stride(-1) == 1 for x in (query, key, value))
    assert len(query_starts) == len(key_starts) > 1 and longest_query > 1
    for starts, rows, longest in ((query_starts, query, longest_query), (key_starts, key, longest_key)):
        assert starts.dtype == torch.int32 and starts.is_contiguous()
        assert starts[0] == 0 and starts[-1] == len(rows) and 0 < starts.diff().min() <= starts.diff().max() <= longest


@contextmanager
def flash_attention(dtypes=(torch.float16, torch.bfloat16)):
    """Gives PyTorch's two operators a CPU form. As in the kernel, the backward pass trusts the output and the sums."""
    calls = []

    @torch.autocast("cpu", enabled=False)
    def forward(query, key, value, *given, scale, window_size_left, window_size_right):
        *starts, longest_query, longest_key, dropout, causal, debug = given
        _require(query, key, value, *starts, longest_query, longest_key, dtypes)
        assert not dropout and not debug
        calls.append(len(key))
        scores = _scores(query, key, *starts, causal, scale, window_size_left, window_size_right)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _for_each_head(value, query))
        return out.to(query.dtype).contiguous(), scores.logsumexp(-1), *(torch.empty(0) for _ in range(3))

    @torch.autocast("cpu", enabled=False)
    def backward(d_out, query, key, value, out, log_sums, *given, scale, window_size_left, window_size_right):
        *starts, _, _, _, causal, _, _ = given
        assert d_out.dtype == out.dtype == query.dtype and log_sums.is_contiguous() and log_sums.dtype == torch.float32
        scores = _scores(query, key, *starts, causal, scale, window_size_left, window_size_right)
        weights = (scores - log_sums[:, :, None]).exp()
        d_weights = torch.einsum("qhd,khd->hqk", d_out.float(), _for_each_head(value, query))
        d_scores = scale * weights * (d_weights - (d_out.float() * out).sum(2).T[:, :, None])
        d_query = torch.einsum("hqk,khd->qhd", d_scores, _for_each_head(key, query))
        pairs = (d_scores, query), (weights, d_out)
        shared = [torch.einsum("hqk,qhd->khd", a, b.float()).unflatten(1, (key.shape[1], -1)).sum(2) for a, b in pairs]
        return tuple(x.to(query.dtype) for x in (d_query, *shared))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


class _Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays operators and kernels on the tensors that they had, and runs no model's Python."""

    def __init__(self, step, rows):
        from triton.runtime.interpreter import InterpretedFunction

        super().__init__()
        self._calls = []
        run = InterpretedFunction.run

        def launch(*args, **kwargs):
            self._calls.append((functools.partial(run, *args, **kwargs), None))
            with _disable_current_modes():
                run(*args, **kwargs)

        with self, mock.patch.object(InterpretedFunction, "run", launch):
            self._logits = step(rows)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.is_nonzero.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        out = func(*args, **kwargs or {})
        self._calls.append((functools.partial(func, *args, **kwargs or {}), out))
        return out

    def __call__(self):
        for call, out in self._calls:
            for new, old in zip(_pytree.tree_leaves(call()), _pytree.tree_leaves(out), strict=True):
                if isinstance(old, torch.Tensor) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)
        return self._logits


@contextmanager
def graphs():
    """Yields the batch sizes of each capture. Where there is a GPU, they are real."""
    from rollwise.backends.cuda.graphs import capture

    captures = []

    def record(step, sizes, device):
        captures.append(sizes)
        if device.type == "cuda":
            return capture(step, sizes, device)
        return {rows: _Recording(step, rows) for rows in sizes}

    with mock.patch("rollwise.backends.cuda.graphs.capture", record):
        yield captures


@contextmanager
def quick_interpreter():
    """Most of the interpreter's time goes into patching Triton anew for each inner call, and checks that it ignores."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    first_call, called = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function)
        return first_call(function, *args, **kwargs)

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(InterpretedFunction, "__call__", call),
        mock.patch.object(interpreter_builder, "options", options),
    ):
        yield
