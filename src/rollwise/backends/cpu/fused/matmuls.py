"""The ways to multiply matrices on a CPU. Each takes and gives float32, whatever it computes in."""

import functools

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

    def __init__(self, arena: Arena, library: Library | None) -> None:
        super().__init__(arena, library)
        self._lines = functools.cache(self.library.int16_lines)
        self._left = torch.empty(0, dtype=torch.int32)  # one place for all left operands, which stays in the cache

    def operand(self, matrix: Tensor) -> Tensor:
        packed = self.arena.empty(*self._packed_shape(matrix), dtype=torch.int32)
        self._pack(matrix, packed, is_left=False)
        return packed

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, base: Tensor | None = None) -> None:
        rows, columns = out.shape
        panels, lines, _ = self._packed_shape(left)
        assert panels * _PANEL >= rows and right.shape[:2] == (-(-columns // _PANEL), lines) and out.stride(1) == 1
        assert base is None or (base.stride(-1) == 1 and base.dtype == torch.float32)
        if self._left.numel() < panels * lines * _PANEL:
            self._left = torch.empty(panels, lines, _PANEL, dtype=torch.int32)
        self._pack(left, self._left, is_left=True)
        pointers = self._left.data_ptr(), right.data_ptr(), out.data_ptr(), None if base is None else base.data_ptr()
        strides = out.stride(0), base.stride(0) if base is not None and base.dim() == 2 else 0
        self.library.multiply_int16(*pointers, rows, columns, lines, *strides, torch.get_num_threads())

    def _packed_shape(self, matrix: Tensor) -> tuple[int, int, int]:
        rows, depth = matrix.shape
        return -(-rows // _PANEL), self._lines(depth), _PANEL

    def _pack(self, matrix: Tensor, packed: Tensor, *, is_left: bool) -> None:
        if 1 not in matrix.stride():
            matrix = matrix.contiguous()
        assert matrix.dtype == torch.float32
        threads = torch.get_num_threads()
        self.library.pack_int16(matrix.data_ptr(), packed.data_ptr(), *matrix.shape, *matrix.stride(), is_left, threads)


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
