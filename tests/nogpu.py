"""What stands in for a GPU: FlashAttention's contract written out, and CUDA graphs as recordings."""

import dataclasses
import functools
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # Triton's interpreter cannot multiply bfloat16


def _flash(query, key, value, query_starts, key_starts, causal, scale, left, right):
    """The mask is aligned to the last key, and a window of `left` keys comes on top of the query's own."""
    right = 0 if causal else right
    outs = []
    queries, keys = query_starts.diff().tolist(), key_starts.diff().tolist()
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k).mul(scale).masked_fill(hidden, -torch.inf)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outs).to(query.dtype)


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
    """Gives PyTorch's two operators a CPU form. Their arguments and the link between them stay PyTorch's own."""
    calls = []

    def forward(*given, scale, window_size_left, window_size_right):
        *tensors, longest_query, longest_key, dropout, causal, debug = given
        _require(*tensors, longest_query, longest_key, dtypes)
        assert not dropout and not debug
        calls.append(len(tensors[1]))
        with torch.autocast("cpu", enabled=False):
            out = _flash(*tensors, causal, scale, window_size_left, window_size_right)
        return out, *(torch.empty(0) for _ in range(4))

    def backward(gradient, query, key, value, _out, _sums, *given, scale, window_size_left, window_size_right):
        query_starts, key_starts, _, _, _, causal, _, _ = given
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
            inputs = [x.detach().requires_grad_() for x in (query, key, value)]
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                out = _flash(*inputs, query_starts, key_starts, causal, scale, window_size_left, window_size_right)
            return torch.autograd.grad(out, inputs, gradient)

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
