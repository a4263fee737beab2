"""Each Triton kernel against a plain reference: on a GPU if there is one, and else under Triton's interpreter."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nogpu import DEVICE, HALF
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

pytest.importorskip("triton")

from rollwise.backends.cuda import reads
from rollwise.backends.cuda.decode import StepInputs
from rollwise.backends.cuda.kernels import layers, scans
from rollwise.backends.cuda.kernels.sampling import draw
from rollwise.backends.kv_cache import PAGE, Entry, KVCache, KVShape, Layers, new_pools
from rollwise.backends.sampling import sample_tokens, seeds
from rollwise.backends.stock.attention import Layer, bias, masked_attention, within
from rollwise.backends.stock.paged_attention import slots_of
from rollwise.backends.stock.runs import Runs
from rollwise.backends.stock.scans import Convolution, Recurrence
from rollwise.ledger import Ledger
from rollwise.models.settings import EngineSettings
from rollwise.models.truncation import Truncation

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ON_GPU = DEVICE.type == "cuda"


def new_cache(shape, pages, dtype=torch.float32):
    return KVCache(new_pools(Layers((shape,)), pages, dtype, DEVICE), Ledger())


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_close(found, expected):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found.float(), expected.float(), rtol=tolerance, atol=tolerance)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def step_inputs(heads, shape, rows, dtype=torch.float32):
    config = types.SimpleNamespace(get_text_config=lambda: types.SimpleNamespace(num_attention_heads=heads))
    policy = {"device": DEVICE, "dtype": dtype, "settings": EngineSettings(max_rows=rows)}
    return StepInputs(types.SimpleNamespace(model=types.SimpleNamespace(config=config), **policy), Layers((shape,)))


def forest(cache, nested, above=()):
    """The paths of entries to the leaves of [(length, children), ...]."""
    for length, children in nested:
        entry = Entry(None, above[-1] if above else None, np.zeros(length, np.int32))
        cache.append(entry, length)
        yield from forest(cache, children, (*above, entry)) if children else [(*above, entry)]


def pages_of(path):
    return [page for entry in path for page in entry.pages]


# Two prompts below a shared prefix that ends within a page, and a long answer with no prompt.
SMALL = [(37, [(5, [(33, []), (2, []), (1, [])]), (32, [(4, [])])]), (3 * PAGE + 1, [])]
LARGE = [(70, [(700, [(n, []) for n in range(1, 1200, 30)]), (5, [(2, [])] * 3)]), (9000, [])]
CASES = [
    (torch.float32, 4, KVShape(2, 16, 16), Layer(0.3, None, None), SMALL),
    (HALF, 24, KVShape(1, 24, 8), Layer(0.2, 40, 2.0), SMALL),  # a group of three rows takes two tasks
    (HALF, 2, KVShape(1, 264, 264), Layer(0.06, 9, None, sinks=torch.tensor([-1.0, 3], device=DEVICE)), SMALL),
]
if ON_GPU:
    CASES += [
        (HALF, 16, KVShape(8, 128, 128), Layer(0.09, None, None), LARGE),
        (HALF, 28, KVShape(4, 128, 128), Layer(0.09, None, None), LARGE),
        (HALF, 8, KVShape(4, 256, 256), Layer(0.06, 512, 50.0), LARGE),
        (HALF, 8, KVShape(1, 512, 512), Layer(0.04, None, None), LARGE),
        (torch.float32, 9, KVShape(3, 64, 64), Layer(0.12, None, None), LARGE),
    ]


@pytest.mark.parametrize(("dtype", "heads", "shape", "layer", "nested"), CASES)
def test_attention_over_pages_equals_attention_over_each_path(monkeypatch, dtype, heads, shape, layer, nested):
    monkeypatch.setattr(reads, "RUN", reads.RUN if nested is LARGE else 2)
    cache = new_cache(shape, 2000 if nested is LARGE else 32, dtype)
    paths = list(forest(cache, nested))
    for pool in cache.layers[0]:
        pool.fill_(torch.nan)  # no slot outside a path may count
        for slots in (slots_of(path[-1]) for path in paths):
            pool[slots // PAGE, :, slots % PAGE] = randn(len(slots), shape.heads, pool.shape[3], dtype=dtype)
    counts = [min(2, path[-1].length) for path in paths]  # some cross a page, and some end after one step
    rows = len(paths) + 1
    inputs = step_inputs(heads, shape, rows, dtype)
    inputs.use(cache)

    for step, places in enumerate(inputs.plan(cache, [*map(pages_of, paths)], counts)):
        query = randn(rows, heads, shape.key_dim, dtype=dtype)
        new = [randn(rows, shape.heads, dim, dtype=dtype) for dim in (shape.key_dim, shape.value_dim)]
        expected = [pool.clone() for pool in cache.layers[0]]
        inputs.places.copy_(places)
        out = inputs.step(rows).attend(query, *new, layer)
        assert not out[-1].any()
        for row in (row for row, count in enumerate(counts) if step < count):
            slots = slots_of(paths[row][-1])
            slots = slots[: len(slots) - counts[row] + step + 1]
            for pool, own in zip(expected, new, strict=True):
                pool[slots[-1] // PAGE, :, slots[-1] % PAGE] = own[row]
            key, value = (pool[slots // PAGE, :, slots % PAGE].float() for pool in expected)
            positions = torch.arange(len(slots), device=DEVICE)
            mask = bias(within(layer.window, positions[-1:, None], positions), torch.float32)
            assert_close(out[row], masked_attention(query[row, None].float(), key, value, mask, layer)[0])
        torch.testing.assert_close(list(cache.layers[0]), expected, rtol=0, atol=0, equal_nan=True)


def test_a_row_of_more_parts_than_are_merged_at_once(monkeypatch):
    monkeypatch.setattr(reads, "RUN", 1)
    shape, layer = KVShape(1, 16, 16), Layer(1.0, None, None)
    cache = new_cache(shape, 32)
    (path,) = forest(cache, [(18 * PAGE, [])])
    keys, values = (pool.normal_()[:18].view(-1, 1, 16) for pool in cache.layers[0])
    inputs = step_inputs(1, shape, 1)
    inputs.use(cache)
    inputs.places.copy_(inputs.plan(cache, [pages_of(path)], [1])[0])
    query = randn(1, 1, 16)
    out = inputs.step(1).attend(query, randn(1, 1, 16), randn(1, 1, 16), layer)
    assert_close(out[0], (query[0] @ keys[:, 0].T).softmax(-1) @ values[:, 0])


@pytest.mark.parametrize("seed", range(20))
def test_the_plan_gives_each_row_its_path_and_reads_a_page_once_for_its_readers(seed):
    rng = np.random.default_rng(seed)

    def nested(depth):
        return [(int(rng.integers(1, 700)), nested(depth - 1)) for _ in range(rng.integers(1, 5))] if depth else []

    cache = new_cache(KVShape(1, 1, 1), 4000)
    paths = [pages_of(path) for path in forest(cache, nested(rng.integers(1, 4)))]
    rng.shuffle(paths)
    plan = reads.plan_reads(cache, paths, len(paths) + 2, most_readers=6)

    by_part, read = {}, []
    for index, (first, end, first_reader, end_reader) in enumerate(plan.tasks):
        assert end - first <= reads.RUN and end_reader - first_reader <= (6 if index < plan.bounds[1] else 1)
        read += plan.pages[first:end, 0].tolist()
        for row, part in plan.readers[first_reader:end_reader]:
            assert plan.parts[row] <= part < plan.parts[row + 1]
            by_part[part] = plan.pages[first:end, 0].tolist()
    for row, path in enumerate([*paths, [], []]):
        assert [page for part in range(plan.parts[row], plan.parts[row + 1]) for page in by_part[part]] == path
    assert (np.bincount(read) == -(-np.bincount(np.concatenate(paths)) // 6)).all()


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("heads", "dim"), [(3, 24), (16, 128)])
def test_norms_rotation_and_swiglu_equal_the_stock_modules(dtype, heads, dim):
    size = heads * dim
    norm, head_norm = Qwen3RMSNorm(size, 0.1).to(DEVICE), Qwen3RMSNorm(dim, 0.1).to(DEVICE)
    for module in (norm, head_norm):
        module.requires_grad_(False).weight.normal_()
    residual, x = randn(2, size), randn(2, size, dtype=dtype)
    for update, expected in ((None, residual), (x, residual + x)):
        total, normed = layers.add_norm(residual, update, norm, dtype)
        assert_close(total, expected)
        assert_close(normed, norm(expected))

    angles = randn(1, 2, dim // 2).repeat(1, 1, 2)
    query = x.view(2, heads, dim)
    for own, normed in ((None, query.float()), (head_norm, head_norm(query.float()))):
        expected, _ = apply_rotary_pos_emb(normed[None], normed[None], angles.cos(), angles.sin(), unsqueeze_dim=2)
        assert_close(layers.rotate(query, angles.cos(), angles.sin(), own), expected[0])

    assert_close(layers.swiglu(x, residual.to(dtype)), F.silu(x.float()) * residual.to(dtype))


def drawn(logits, temperatures, keys, positions):
    noise = torch.from_numpy(seeds(keys, positions).view(np.int64))
    given = logits, temperatures, noise, torch.arange(len(logits))
    return [column.cpu().numpy() for column in draw(*(x.to(DEVICE) for x in given))]


@pytest.mark.parametrize(("vocabulary", "rows"), [(7, 12), (101, 12), (151_936, 256 if ON_GPU else 4)])
def test_the_device_draws_what_the_cpu_draws(vocabulary, rows):
    logits = (2 * torch.randn(rows, vocabulary)).to(HALF)
    logits[1, : vocabulary * 3 // 4] = -torch.inf
    logits[3, [2, -1]] = 20  # greedy takes the first
    temperatures = torch.tensor([1, 0.7, 1.5, 0]).repeat(rows // 4)
    keys = np.random.default_rng(0).integers(2**64, size=rows, dtype=np.uint64).tolist()
    tokens, logprobs, entropies = drawn(logits, temperatures, keys, range(rows))
    expected = sample_tokens(logits, temperatures.tolist(), keys, range(rows), Truncation())
    assert tokens.tolist() == [token for token, _, _ in expected]
    exact = torch.distributions.Categorical(logits=logits.double() / temperatures.where(temperatures > 0, 1)[:, None])
    assert logprobs == pytest.approx(exact.log_prob(torch.from_numpy(tokens)).numpy(), abs=1e-4)
    assert entropies == pytest.approx(exact.entropy().numpy(), abs=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_logits_give_a_token_that_exists_and_a_log_prob_that_tells():
    logits = torch.randn(4, 101)
    logits[0, 50], logits[1, 3], logits[2], logits[3] = torch.nan, torch.inf, torch.nan, -torch.inf
    tokens, logprobs, _ = drawn(logits, torch.ones(4), range(4), range(4))
    assert ((tokens >= 0) & (tokens < 101)).all() and not np.isfinite(logprobs).any()


def scan_of(kind, rows, dtype):
    if kind == "convolution":
        return Convolution(randn(rows, 1100, dtype=dtype), randn(1100, 4), None, has_silu=True)
    if kind == "convolution with a bias":
        return Convolution(randn(rows, 5, dtype=dtype), randn(5, 3), randn(5), has_silu=False)
    query, key = randn(2, rows, 2, 12, dtype=dtype) / 2
    rates = randn(rows, 4).sigmoid()
    return Recurrence(query, key, randn(rows, 4, 40, dtype=dtype), -rates, rates.flip(0), kind == "delta rule", None)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("kind", ["convolution", "convolution with a bias", "delta rule", "Mamba 2"])
def test_a_step_of_a_scan_changes_only_the_states_of_its_rows(kind, dtype):
    slots = torch.tensor([3, 0, -1], device=DEVICE)  # the last row is idle
    layer = scan_of(kind, len(slots), dtype)
    pool = randn(5, *layer.state_shape, dtype=dtype).float()
    expected = pool.clone()
    out = Runs([1] * 3, [3, 0, 4], [3, 0, 4], DEVICE).in_place(layer, expected)
    expected[4] = pool[4]
    kernel = scans.convolve if isinstance(layer, Convolution) else scans.recur
    assert_close(kernel(layer, slots, torch.tensor([pool.data_ptr()], device=DEVICE))[:2], out[:2])
    assert_close(pool, expected)
