"""The kernels in C against PyTorch, at sizes that fill no vector, tile or slab."""

import functools

import numpy as np
import pytest
import tiny
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from rollwise.backends.cpu.arena import Arena
from rollwise.backends.cpu.fused.matmuls import Int16, native_few_rows
from rollwise.backends.cpu.native.attention import NativePacked
from rollwise.backends.cpu.native.library import _processor_flags, compiled
from rollwise.backends.cpu.native.runs import NativeRuns
from rollwise.backends.kv_cache import KVShape
from rollwise.backends.stock.attention import Layer
from rollwise.backends.stock.packed import Packed
from rollwise.backends.stock.runs import Runs
from rollwise.backends.stock.scans import Recurrence, delta_rule_chunked


@pytest.fixture(autouse=True)
def _three_threads():
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.fixture(params=[8, 16])
def any_width(request, library, monkeypatch):
    """The kernels for vectors of AVX2's and of AVX-512's width, whichever this processor has."""
    monkeypatch.setenv("CC", f"cc -DLANES={request.param}")
    return compiled([KVShape(2, 8, 8)])


def test_the_product_of_few_rows_is_right_at_any_size_and_the_same_in_any_batch(library):
    rng = np.random.default_rng(0)
    for rows, ins, outs in [(1, 1, 1), (16, 300, 306), *rng.integers(1, [70, 400, 400], size=(20, 3))]:
        x, weight = torch.randn(rows, ins), torch.randn(outs, ins)
        found = native_few_rows(library, x.T.contiguous().T[None], weight)[0]
        assert (found - x.double() @ weight.double().T).abs().max() < 2e-4
        assert found[-1:].equal(native_few_rows(library, x[-1:], weight))


def product(matmul, left, right, base=None):
    out = torch.full((len(left), len(right) + 2), torch.nan)
    matmul.multiply(left, matmul.operand(right), out[:, 1:-1], base)
    assert out[:, [0, -1]].isnan().all()
    return out[:, 1:-1]


def test_the_int16_product_is_close_at_any_size_layout_and_scale(any_width):
    matmul, rng = Int16(Arena.shared(), any_width), np.random.default_rng(0)
    sizes = [(1, 1, 1), (37, 4101, 53), (200, 2048, 17), *rng.integers(1, [200, 700, 200], size=(12, 3))]
    for index, (rows, depth, columns) in enumerate(sizes):
        left = torch.randn(rows, depth) * 10 ** (torch.rand(rows, 1) * 16 - 10)
        right = torch.randn(depth, columns).T if index % 2 else torch.randn(columns, depth)
        left = left.T.contiguous().T if index % 3 else left
        lengths = left.norm(dim=1)[:, None] * right.norm(dim=1)
        found = product(matmul, left, right)
        assert ((found - left.double() @ right.double().T).abs() / lengths).max() < 1e-4
        for base in (torch.randn(columns), torch.randn(rows, columns)):
            assert ((product(matmul, left, right, base) - base - found).abs() / (1 + lengths)).max() < 1e-6


def test_int16_gives_the_same_bits_on_amx_as_on_vectors(library, monkeypatch):
    if "-DTILES" not in _processor_flags():
        pytest.skip("AMX cannot be used here")
    monkeypatch.setenv("CC", "cc -mno-amx-int8")
    tiles, vectors = (Int16(Arena.shared(), built) for built in (library, compiled([KVShape(2, 8, 8)])))
    assert tiles.library.int16_lines(1) > vectors.library.int16_lines(1)
    left, right = torch.randn(37, 4101), torch.randn(53, 4101)
    for operands in ((left, right), (left.T.contiguous().T, right.T.contiguous().T)):
        assert product(tiles, *operands).equal(product(vectors, *operands))


def test_int16_neither_overflows_nor_hides_damage_nor_mixes_rows(any_width):
    matmul = Int16(Arena.shared(), any_width)
    extremes = torch.cat([torch.ones(1, 5000), -torch.ones(1, 5000), torch.eye(1, 5000), torch.zeros(1, 5000)])
    assert product(matmul, extremes, extremes).allclose(extremes @ extremes.T, rtol=3e-3)
    x, weight = torch.randn(40, 300), torch.randn(50, 300)
    alone = product(matmul, x[-1:], weight)
    x[0, 7], x[1, 9] = torch.nan, torch.inf
    found = product(matmul, x, weight)
    assert not found[:2].isfinite().any() and found[-1:].equal(alone)


@pytest.mark.parametrize(("group", "window"), [(1, None), (3, None), (7, 11)])
def test_tree_attention_and_its_gradients_equal_pytorchs(any_width, group, window):
    rng = np.random.default_rng(group)
    segments = [segment for depth in (1, 4, 2) for segment in tiny.random_tree(rng, depth, longest=70).walk()]
    packed = Packed(segments, torch.device("cpu"))
    inputs = [torch.randn(len(packed.tokens), heads, 8).mul(2).requires_grad_() for heads in (2 * group, 2, 2)]
    outer = torch.randn_like(inputs[0])
    results = []
    for plan in (NativePacked(packed, any_width, Arena.shared()), packed):
        out = plan.attend(*inputs, Layer(0.4, window, None))
        results.append([out.detach(), *torch.autograd.grad(out, inputs, outer)])
    assert max(map(tiny.relative_error, *results)) < 1e-5


def test_the_gradient_of_a_decay_holds_over_a_long_run_however_fast_a_head_forgets(library):
    torch.manual_seed(0)
    query, key, value, weights = torch.nn.functional.silu(torch.randn(4, 2048, 5, 32))
    steps = torch.nn.functional.softplus(torch.randn(2048, 5) + 1)
    rate = torch.rand(2048, 5)
    chunked = functools.partial(delta_rule_chunked, torch_chunk_gated_delta_rule)
    gradients = []
    for runs in (NativeRuns([2048], [0], [1], library), Runs([2048], [0], [1], torch.device("cpu"))):
        logs = torch.tensor([0.01, 1, 5, 16, 100]).log().requires_grad_()
        out, _ = runs.after(Recurrence(query, key, value, -logs.exp() * steps, rate, True, chunked), None)
        (torch.nn.functional.rms_norm(out, [32], eps=1e-6) * weights).sum().backward()
        gradients.append(logs.grad)
    torch.testing.assert_close(*gradients, rtol=0.003, atol=0.03)
