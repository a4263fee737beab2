"""The ways to multiply matrices on a CPU. Each takes and gives float32, whatever it computes in."""

import torch
from torch import Tensor

from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.native.library import Library

FEW_ROWS = 128  # up to here, a BLAS spends more on repacking the weight than on the product
SMALLEST = 2**16  # weights of a layer; below that, a call costs more than its kernel saves

_PANEL = 16  # as in few_rows.c and panel.h


def native_few_rows(library: Library, x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a contiguous weight."""
    (outs, ins) = weight.shape
    x = x.contiguous()
    assert x.shape[-1] == ins and x.dtype == weight.dtype == torch.float32
    rows = x.numel() // ins
    y = x.new_empty((*x.shape[:-1], outs))
    panels = x.new_empty((rows + _PANEL) * ins)
    pointers = x.data_ptr(), weight.data_ptr(), y.data_ptr(), panels.data_ptr()
    library.multiply_few_rows(*pointers, rows, ins, outs, torch.get_num_threads())
    return y


def onednn_few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN repacks its second operand, so the small one goes there."""
    return _onednn(weight, x.flatten(0, -2)).T.contiguous().view(*x.shape[:-1], -1)


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")  # type: ignore[no-any-return]


class Blas:
    """In float32, on the weights as they lie."""

    converts = False
    """Whether an operand is a copy. The weights of layers with one input are then joined."""

    def __init__(self, arena: Arena, library: Library | None) -> None:
        self.arena = arena
        self.library = library

    def operand(self, matrix: Tensor) -> Tensor:
        """A [rows, depth] matrix, or a transposed view that is one, in the form that `multiply` reads on its right."""
        return matrix

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, base: Tensor | None = None) -> None:
        """`out = base + left @ right.T`. The base may be `out` itself, or one row for all."""
        few_rows = len(left) <= FEW_ROWS and right.numel() >= SMALLEST and right.is_contiguous()
        if few_rows and self.library:
            _store(native_few_rows(self.library, left, right), out, base)
        elif few_rows and torch.backends.mkldnn.is_available():
            _store(onednn_few_rows(left, right), out, base)
        else:
            self._multiply_many(left, right, out, base)

    def _multiply_many(self, left: Tensor, right: Tensor, out: Tensor, base: Tensor | None) -> None:
        if base is None:
            torch.mm(left, right.T, out=out)
        else:
            torch.addmm(base, left, right.T, out=out)


class OneDnn(Blas):
    """In float32 too. It uses AVX-512 on AMD's processors, which PyTorch's BLAS does not."""

    def _multiply_many(self, left: Tensor, right: Tensor, out: Tensor, base: Tensor | None) -> None:
        _store(_onednn(left, right), out, base)


class Bfloat16(Blas):
    converts = True

    def operand(self, matrix: Tensor) -> Tensor:
        if matrix.stride(1) != 1:
            return self.operand(matrix.T).T
        return self.arena.empty(*matrix.shape, dtype=torch.bfloat16).copy_(matrix)

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, base: Tensor | None = None) -> None:
        product = self.arena.empty(*out.shape, dtype=torch.bfloat16)
        _store(torch.mm(self.operand(left), right.T, out=product), out, base)


class Int16(Blas):
    """By `int16.c`, which explains the format."""

    converts = True
    library: Library

    def operand(self, matrix: Tensor, is_left: bool = False) -> Tensor:
        rows, depth = matrix.shape
        if 1 not in matrix.stride():
            matrix = matrix.contiguous()
        assert matrix.dtype == torch.float32
        packed = self.arena.empty(-(-rows // _PANEL), self.library.int16_lines(depth), _PANEL, dtype=torch.int32)
        threads = torch.get_num_threads()
        self.library.pack_int16(matrix.data_ptr(), packed.data_ptr(), rows, depth, *matrix.stride(), is_left, threads)
        return packed

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, base: Tensor | None = None) -> None:
        rows, columns = out.shape
        left = self.operand(left, is_left=True)
        panels, lines, _ = left.shape
        assert panels * _PANEL >= rows and right.shape[:2] == (-(-columns // _PANEL), lines) and out.stride(1) == 1
        assert base is None or (base.stride(-1) == 1 and base.dtype == torch.float32)
        pointers = left.data_ptr(), right.data_ptr(), out.data_ptr(), None if base is None else base.data_ptr()
        strides = out.stride(0), base.stride(0) if base is not None and base.dim() == 2 else 0
        self.library.multiply_int16(*pointers, rows, columns, lines, *strides, torch.get_num_threads())


def _store(product: Tensor, out: Tensor, base: Tensor | None) -> None:
    if base is None:
        out.copy_(product)
    else:
        torch.add(base, product, out=out)


MATMULS: dict[str, type[Blas]] = {
    "fused-int16": Int16,
    "fused": Blas,
    "fused-onednn": OneDnn,
    "fused-bfloat16": Bfloat16,
}
"""By their names in `engine.kernels`."""
