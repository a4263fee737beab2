"""The stages of `gpu.py` that run rollwise. Each puts its figures into a dict, and raises if it fails."""

import dataclasses
import hashlib
import importlib.metadata
import json
import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig, Qwen3Config
from workloads import LR, QWEN3, QWEN3_5, SAMPLES

from rollwise.backends.flat import Flat
from rollwise.backends.stock.backend import Stock
from rollwise.config.config import Config
from rollwise.inference.request import Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.learner.learner import Learner
from rollwise.learner.settings import LossSettings, OptimSettings
from rollwise.ledger import Ledger
from rollwise.models.memory import GIB, Machine
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.truncation import Truncation
from rollwise.rollout.growth import extend, grow
from rollwise.trainer import Trainer
from rollwise.training.estimate import estimate_memory
from rollwise.training.job import prepare
from rollwise.training.recorder import Recorder
from rollwise.tree import Author, Segment, Term

TESTS = Path(__file__).parent.parent / "tests"
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TINY_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
TINY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
TINY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
SMALL_CARD = 20  # GiB
STEPS = 3  # of which the first is warm-up


@dataclasses.dataclass
class Bench:
    """The workload, which is the same for rollwise and its peers, and the outcomes so far."""

    small: bool
    folder: Path
    report: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.device = "cpu" if self.small else "cuda"
        self.model = str(self.folder / "model")
        self.hybrid = str(self.folder / "hybrid")
        self.prompt_tokens = 8 if self.small else 256
        self.max_tokens = 2 if self.small else 512

    @property
    def groups(self):
        return 1 if self.small else 32 if self.report["card"]["gib"] > 70 else 8

    def machine(self, model=None):
        """With the precision that rollwise takes for this model, and that the peers get too."""
        config = transformers.AutoConfig.from_pretrained(model) if model else None
        return Machine.here(EngineSettings(device=self.device), config)

    def prompts(self, count):
        vocabulary = transformers.AutoConfig.from_pretrained(self.model).vocab_size
        return np.random.default_rng(0).integers(1, vocabulary, (count, self.prompt_tokens), np.int32)

    def rows(self):
        return [{"prompt": " ".join(f"t{token}" for token in row)} for row in self.prompts(STEPS * self.groups)]

    def clock(self):
        if not self.small:
            torch.cuda.synchronize()
        return time.perf_counter()

    def peak_gib(self):
        if self.small:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
        return torch.cuda.max_memory_reserved() / GIB


def alternating(completions, **_):
    """A reward with which every answer has a gradient."""
    return [float(place % 2) for place in range(len(completions))]


def save_model(bench, kind, shape, folder):
    """Random weights all but never write the stop token, so every answer has the full length."""
    torch.manual_seed(0)
    config = kind(**shape, eos_token_id=0)
    with torch.device(bench.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{i}" if i else "</s>": i for i in range(config.vocab_size)}, "t1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="</s>")
    tokenizer.save_pretrained(folder)


def card(bench, figures):
    """Measures the rates of which the benchmarks give their shares, and writes the models."""
    packages = ("torch", "transformers", "triton", "peft")
    figures["versions"] = {name: importlib.metadata.version(name) for name in packages}
    figures["name"] = "CPU" if bench.small else torch.cuda.get_device_name()
    machine = bench.machine()
    figures["gib"] = round(machine.total / GIB, 1)
    figures["dtype"] = str(machine.dtype).removeprefix("torch.")

    def best_seconds(call):
        marks = [bench.clock()]
        for _ in range(20):
            call()
            marks.append(bench.clock())
        return min(np.diff(marks))

    source = torch.empty(2**20 if bench.small else 2**31, dtype=torch.uint8, device=bench.device)
    target = torch.empty_like(source)
    figures["copy_gb_per_second"] = round(2 * source.nbytes / best_seconds(lambda: target.copy_(source)) / 1e9, 1)
    size = 256 if bench.small else 8192
    matrix = torch.randn(size, size, dtype=machine.dtype, device=bench.device)
    figures["matmul_tflops"] = round(2 * size**3 / best_seconds(lambda: matrix @ matrix) / 1e12, 4)

    name = "1.7B" if figures["gib"] > 70 else "0.6B"
    depth = {"num_hidden_layers": 8} if figures["gib"] < SMALL_CARD else {}
    shape = QWEN3[name] | (TINY if bench.small else depth)
    hybrid = QWEN3_5 | (TINY | TINY_HYBRID if bench.small else depth)
    for key, own, sizes in (("model", f"Qwen3-{name}", shape), ("hybrid", "Qwen3.5-0.8B", hybrid)):
        figures[key] = "tiny" if bench.small else f"{own}, {sizes['num_hidden_layers']} layers"
    save_model(bench, Qwen3Config, shape, bench.model)
    save_model(bench, Qwen3_5TextConfig, hybrid, bench.hybrid)
    cut = {} if bench.small else {"num_hidden_layers": 2, "vocab_size": 8192}
    save_model(bench, Qwen3Config, shape | cut, short(bench))


def short(bench):
    """A model of a few real layers, whose checkpoints are quick to write."""
    return str(bench.folder / "short")


def _has_flash(bench):
    return bench.report["card"].get("dtype") == "bfloat16"


def _tests(bench, figures, paths, few):
    """The small run takes only a `few`, since the test suite has them all."""
    figures.update(passed=0, skipped=0, failures=[])

    class Tally:
        def pytest_runtest_logreport(self, report):
            if report.failed:
                figures["failures"] = [*figures["failures"], report.nodeid]
            elif report.skipped or report.when == "call":
                figures[report.outcome] += 1

    options = ["-q", "-p", "no:cacheprovider", "--basetemp", str(bench.folder / f"tests-{os.getpid()}")]
    if status := pytest.main([*options, *(str(TESTS / path) for path in paths), "-k", few * bench.small], [Tally()]):
        raise AssertionError(f"pytest ended with status {status}")


def kernel_tests(bench, figures):
    flash = ["backends/test_varlen.py"] if bench.small or _has_flash(bench) else []
    _tests(bench, figures, ["backends/cuda/test_triton.py", *flash], "swiglu and 24")


def runner_tests(bench, figures):
    _tests(bench, figures, ["backends/cuda/test_runner.py"], "damaged")


def loop_tests(bench, figures):
    _tests(bench, figures, ["backends/cuda/test_on_gpu.py"], "learns")
    return None if figures["passed"] else "skipped"


def _train_short(bench, seen, dies):
    def reward(completions, trainer_state, **_):
        with seen.open("a") as file:
            print(trainer_state.global_step, hashlib.sha256(str(completions).encode()).hexdigest(), file=file)
        if dies and trainer_state.global_step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return alternating(completions)

    rows = [{"prompt": f"t{first} t2 t3"} for first in range(1, 17)]
    settings = {"steps": 4, "prompts": 2, "max_tokens": 40, "lr": 1e-3, "checkpoint_every": 2, "resume": not dies}
    engine = {"device": bench.device, "cache_gb": 0.1}
    Trainer(short(bench), rows, reward, out=bench.folder / "killed", engine=engine, **settings).train()


def kill_and_resume(bench, figures):
    """The step that the kill interrupts must be sampled again token for token, from the checkpoint's weights."""
    answers = []
    for dies, expected in ((True, -signal.SIGKILL), (False, 0)):
        seen = bench.folder / f"seen-{dies}.txt"
        process = multiprocessing.Process(target=_train_short, args=(bench, seen, dies))
        process.start()
        process.join()
        assert process.exitcode == expected, f"a run ended with status {process.exitcode}, not {expected}"
        answers.append(dict(line.split() for line in seen.read_text().splitlines()))
    rows = map(json.loads, (bench.folder / "killed" / "metrics.jsonl").read_text().splitlines())
    figures["steps"] = [row["step"] for row in rows if "reward" in row]
    figures["repeats_the_interrupted_step"] = answers[0]["2"] == answers[1]["2"]
    assert figures["steps"] == [1, 2, 3, 4] and list(answers[1]) == ["2", "3"], "steps were lost or repeated"
    assert figures["repeats_the_interrupted_step"], "the resumed run sampled other answers"


def _load(bench, figures, kernels="auto"):
    began = bench.clock()
    policy = load_policy(bench.model, EngineSettings(device=bench.device, kernels=kernels), LoraSettings())
    figures["start_up_seconds"] = round(bench.clock() - began, 1)
    figures["kernels"] = "flat" if isinstance(policy.backend, Flat) else policy.backend.name
    figures["flash_attention"] = getattr(policy.backend, "flash", False)
    return policy


def decode(bench, figures):
    """Whole rollouts, with prefill and the cache's allocation. Graphs are captured in an earlier one."""
    policy = _load(bench, figures, "triton" if bench.small else "auto")
    weights = policy.model.num_parameters() * policy.dtype.itemsize
    token = policy.backend.layers.bytes_per_token(policy.dtype)

    def rollout(groups, max_tokens):
        async def answers():
            roots = [Segment(prompt, key=key) for key, prompt in enumerate(bench.prompts(groups))]
            return await extend([(root, Request(1, max_tokens)) for root in roots for _ in range(SAMPLES)])

        return grow(sampler_for(policy, Truncation(), Ledger()), [answers()])[0]

    rollout(1, 1)
    for groups in sorted({1, bench.groups}):
        began = bench.clock()
        answers = rollout(groups, bench.max_tokens)
        seconds = bench.clock() - began
        lengths = np.array([len(answer.tokens) for answer in answers])
        moved = lengths.max() * (weights + groups * bench.prompt_tokens * token) + (lengths**2).sum() / 2 * token
        figures[f"{len(answers)}_rows"] = {
            "tokens_per_second": round(lengths.sum() / seconds),
            "share_of_bandwidth": round(moved / seconds / 1e9 / bench.report["card"]["copy_gb_per_second"], 3),
        }

    gaps = np.concatenate([_gaps_to_stock(policy, answer) for answer in (answers[0], answers[-1])])
    figures["gap_to_stock_model"] = float(gaps.mean())
    assert gaps.mean() < policy.backend.tolerance(policy).of_samples(len(gaps)), "log-probs differ"
    assert figures["kernels"] == "triton", "the fastest kernels failed the start-up check"


@torch.no_grad()
def _gaps_to_stock(policy, answer):
    tokens = torch.from_numpy(answer.sequence()).long().to(policy.device)
    with policy.as_stock():
        logits = policy.flat_logits(tokens[:-1], len(answer.tokens))
    expected = logits.float().log_softmax(-1).gather(1, tokens[answer.start :, None]).squeeze(1)
    return np.abs(expected.cpu().numpy() - answer.logprobs)


def learner(bench, figures):
    """An update on a quarter of a step's groups. Arithmetic is that of the matmuls, with a prompt counted once."""
    policy = _load(bench, figures)
    rng = np.random.default_rng(0)
    logprobs = np.zeros(bench.max_tokens, np.float32)
    terms = [
        Term(Segment(rng.choice(root.tokens, bench.max_tokens), root, Author.POLICY, logprobs=logprobs), 1, 1e-4, True)
        for root in map(Segment, bench.prompts(max(1, bench.groups // 4)))
        for _ in range(SAMPLES)
    ]
    head = policy.head.linear.weight.numel()
    layers = sum(weight.numel() for weight in policy.model.model.layers.parameters())
    ledger = Ledger()
    trainer = Learner(policy, LossSettings(), OptimSettings(), Truncation(), ledger)
    flash = {"flash": policy.backend} if figures["flash_attention"] else {}
    backends = flash | {"masked": Stock(policy.backend.layers) if flash else policy.backend}
    for name, backend in backends.items():
        policy.backend = backend
        trainer.learn([terms[:SAMPLES]], LR)
        ledger.take_counts()
        began = bench.clock()
        trainer.learn([terms], LR)
        seconds = bench.clock() - began
        flop = 6 * (layers * ledger["tokens/backward"] + head * ledger["tokens/trained"])
        figures[name] = {
            "tokens_per_second": round(ledger["tokens/backward"] / seconds),
            "share_of_arithmetic": round(flop / seconds / 1e12 / bench.report["card"]["matmul_tflops"], 3),
        }
    assert figures["flash_attention"] or not _has_flash(bench), "FlashAttention failed the start-up check"


def step(bench, figures):
    _steps(bench, figures, bench.model, "triton")


def hybrid_step(bench, figures):
    _steps(bench, figures, bench.hybrid, "captured")


def _steps(bench, figures, model, best_kernels):
    """GRPO through `Trainer`, with default settings."""
    out = Path(f"{model}-run")
    settings = {"model": model, "data": bench.rows(), "reward": alternating, "method": "grpo", "out": out}
    settings |= {"steps": STEPS, "prompts": bench.groups, "samples": SAMPLES, "max_tokens": bench.max_tokens}
    settings |= {"lr": LR, "engine": {"device": bench.device}}
    with prepare(Config.build(settings, None)) as job:
        figures["estimated_gib"] = round(estimate_memory(job, bench.machine(model)).peak / GIB, 2)
    rows = []

    class Tally(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "step_time" not in logs:
                return
            rows.append(logs)
            figures["kernels"] = json.loads((out / "run.json").read_text())["kernels"]
            note_steps(bench, figures, [row["step_time"] for row in rows])
            figures["gap_to_learner"] = max(row["sampling/sampling_logp_difference/mean"] for row in rows)
            for key in ("seconds/sample", "seconds/learn", "tokens/generated") if rows[1:] else ():
                figures[key] = round((rows[-1][key] - rows[0][key]) / (len(rows) - 1), 3)

    with mock.patch.object(Recorder, "finish"):  # saving would take longer than training
        Trainer(**settings, callbacks=[Tally()]).train()
    assert sum(row["updates/taken"] for row in rows) == STEPS, "an update was skipped"
    warnings = " ".join(figures.get("warnings", ()))
    assert "flat path" not in warnings and "start-up check" not in warnings, "it fell back to slower kernels"
    if not bench.small:
        assert figures["kernels"] == best_kernels, "the fastest kernels failed the start-up check"
        assert abs(figures["estimated_gib"] / figures["peak_gib"] - 1) <= 0.15, "the estimate is off by over 15%"


def note_steps(bench, figures, seconds):
    """Of the steps so far. The first is warm-up."""
    figures["first_step_seconds"] = round(seconds[0], 3)
    figures["peak_gib"] = round(bench.peak_gib(), 2)
    if seconds[1:]:
        figures["step_seconds"] = round(fmean(seconds[1:]), 3)
