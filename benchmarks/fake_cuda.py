"""A GPU that is not there: tensors have shapes and no values, and what they would cost is counted.

PyTorch's operators run on fake CUDA tensors. Triton's launches are noted and not run, and can be compiled afterwards.
"""

import collections
import contextlib
import ctypes
import functools
import types
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, MockTensor

aten = torch.ops.aten

_UNWRITTEN = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, torch.ops.prim.device)
_FETCHES = ("cpu", "tolist", "item", "__bool__", "__int__", "__float__")
_ADDRESS = 16


def nbytes(*values):
    return sum(x.numel() * x.element_size() for x in _pytree.tree_leaves(values) if isinstance(x, torch.Tensor))


class Card:
    def __init__(self, gib):
        self.counts = collections.Counter()
        """`bytes` read and written, `kernels` run, `waits` of the host for the device, and `graphs` captured."""
        self.operators = collections.Counter()
        self.launches = {}
        """One launch of each variant of a Triton kernel."""
        self.fakes_host = False
        """Whether new tensors on the host are fake too."""
        self._total = int(gib * 2**30)

    @contextlib.contextmanager
    def present(self):
        answers = {
            "is_available": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "mem_get_info": (self._total, self._total),
            "current_device": 0,
            "get_device_capability": (9, 0),
            "get_sync_debug_mode": 0,
        }
        idle = ("graph_pool_handle", "Stream", "stream", "set_sync_debug_mode", "synchronize")
        _lend_a_device_guard()
        with contextlib.ExitStack() as stack:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            for name, answer in answers.items():
                stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
            for name in idle:
                stack.enter_context(mock.patch.object(torch.cuda, name, mock.MagicMock()))
            stack.enter_context(mock.patch.object(torch.cuda, "CUDAGraph", functools.partial(_Graph, self)))
            stack.enter_context(mock.patch.object(torch.cuda, "graph", _Graph.capture))
            stack.enter_context(mock.patch.object(JITFunction, "run", functools.partialmethod(_launch, self)))
            stack.enter_context(_Operators(self))
            stack.enter_context(_Transfers(self))
            yield

    def compile(self, capability):
        """Yields each variant that was launched, compiled as Triton would for such a GPU."""
        target = GPUTarget("cuda", capability, 32)
        driver = types.SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
        )
        triton.runtime.driver.set_active(driver)
        for kernel, args, kwargs in self.launches.values():
            yield kernel.run(*args, **kwargs | {"warmup": True})


def _lend_a_device_guard():
    """Indexing selects its tensor's device, which fails without CUDA. The meta device's guard does nothing."""
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so")
    guards = (ctypes.c_void_p * 32).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[torch._C._autograd.DeviceType.CUDA.value] = guards[torch._C._autograd.DeviceType.Meta.value]


def _launch(kernel, card, *args, **kwargs):
    """Counts each tensor among the arguments as moved once."""
    card.counts.update(kernels=1, bytes=nbytes(args))
    given = [_Argument(x) if isinstance(x, torch.Tensor) else x for x in args]
    variant = [(x.dtype, x.data_ptr()) if isinstance(x, _Argument) else x for x in given]
    named = [pair for pair in kwargs.items() if pair[0] != "grid"]
    card.launches.setdefault((kernel, *variant, *named), (kernel, given, kwargs))


class _Argument(MockTensor):
    """Triton compiles for a tensor's type, and for whether its address is a multiple of 16."""

    def __init__(self, tensor):
        assert tensor.is_cuda and tensor.is_contiguous()
        super().__init__(tensor.dtype)
        self._misalignment = tensor.storage_offset() * tensor.element_size() % 16

    def data_ptr(self):
        return self._misalignment


class _Graph:
    def __init__(self, card):
        self._card = card

    @contextlib.contextmanager
    def capture(self, pool, stream, capture_error_mode):
        before = self._card.counts.copy()
        yield
        self._cost = self._card.counts - before
        assert not self._cost["waits"], "the host waits for the device during a capture"
        self._card.counts["graphs"] += 1

    def replay(self):
        self._card.counts.update(self._cost)


class _Operators(TorchDispatchMode):
    """Counts an operator's inputs and outputs as moved once. The host's tensors stay real."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (self._card.fakes_host or _on_device((args, kwargs))):
            with unset_fake_temporarily():
                return func(*args, **kwargs or {})
        out = func(*args, **kwargs or {})
        packet = func.overloadpacket
        copied = packet in (aten.to, aten.contiguous, aten.reshape, aten.flatten) and _apart(out, args[0])
        if (copied or not func.is_view) and packet not in _UNWRITTEN:
            self._card.operators[packet.__name__] += 1
            self._card.counts.update(kernels=1, bytes=nbytes(out, out if packet is aten.embedding else args))
        return out


def _on_device(values):
    leaves = _pytree.tree_leaves(values)
    return any(isinstance(x, FakeTensor) or (isinstance(x, torch.device) and x.type == "cuda") for x in leaves)


def _apart(one, other):
    return one.untyped_storage() is not other.untyped_storage()


class _Transfers(TorchFunctionMode):
    """What comes back from the device is what was sent to it; or ones, if it was computed there."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        fake = bool(args) and isinstance(args[0], FakeTensor)
        if fake and name == "data_ptr":
            return _ADDRESS
        if fake and name in _FETCHES:
            self._card.counts["waits"] += 1
            sent = getattr(args[0], "sent", None)
            return func(torch.ones(args[0].shape, dtype=args[0].dtype) if sent is None else sent)
        device = torch.device(kwargs.get("device") or torch.get_default_device()) if name == "tensor" else None
        if device and device.type == "cuda":
            return self.__torch_function__(torch.Tensor.to, types, (func(*args, **kwargs | {"device": "cpu"}), device))
        if name == "to" and not fake and isinstance(args[-1], torch.device) and _on_device(args):
            self._card.counts["waits"] += not kwargs.get("non_blocking")
            out = torch.empty(args[0].shape, dtype=args[0].dtype, device=args[1])
            out.sent = args[0]
            return out
        return func(*args, **kwargs)
