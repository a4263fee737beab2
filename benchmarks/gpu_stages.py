"""The stages of `gpu.py` that run rollwise. Each puts its figures into a dict, and raises if it fails."""

import dataclasses
import hashlib
import importlib.metadata
import itertools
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
from transformers import Qwen3Config, Qwen3ForCausalLM
from workloads import LR, QWEN3, SAMPLES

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
STEPS = 3  # of which the first is warm-up


@dataclasses.dataclass
class Bench:
    """The workload, which is the same for rollwise and its peers, and the outcomes so far."""

    small: bool
    folder: Path
    report: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.device = "cpu" if self.small else "cuda"
        self.dtype = torch.float32 if self.small else torch.bfloat16
        self.model = str(self.folder / "model")
        self.prompt_tokens = 8 if self.small else 256
        self.max_tokens = 2 if self.small else 512

    @property
    def groups(self):
        return 1 if self.small else 32 if self.report["card"]["gib"] > 70 else 8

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


def save_model(bench, shape, folder):
    """Random weights all but never write the stop token, so every answer has the full length."""
    torch.manual_seed(0)
    config = Qwen3Config(**shape, eos_token_id=0)
    with torch.device(bench.device):
        Qwen3ForCausalLM(config).to(bench.dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{i}" if i else "</s>": i for i in range(config.vocab_size)}, "t1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="</s>")
    tokenizer.save_pretrained(folder)


def card(bench, figures):
    """Measures the rates of which the benchmarks give their shares, and writes the models."""
    packages = ("torch", "transformers", "triton")
    figures["versions"] = {name: importlib.metadata.version(name) for name in packages}
    figures["name"] = "CPU" if bench.small else torch.cuda.get_device_name()
    figures["gib"] = round(Machine.here(EngineSettings(device=bench.device)).total / GIB, 1)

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
    matrix = torch.randn(size, size, dtype=bench.dtype, device=bench.device)
    figures["matmul_tflops"] = round(2 * size**3 / best_seconds(lambda: matrix @ matrix) / 1e12, 4)

    name = "1.7B" if figures["gib"] > 70 else "0.6B"
    shape = QWEN3[name] | (TINY if bench.small else {})
    figures["model"] = "tiny" if bench.small else f"Qwen3-{name}"
    save_model(bench, shape, bench.model)
    save_model(bench, shape if bench.small else shape | {"num_hidden_layers": 2, "vocab_size": 8192}, short(bench))


def short(bench):
    """A model of a few real layers, whose checkpoints are quick to write."""
    return str(bench.folder / "short")


def _tests(bench, figures, paths, few):
    """The small run takes only a `few`, since the test suite has them all."""

    class Tally:
        def pytest_terminal_summary(self, terminalreporter):
            stats = terminalreporter.stats
            figures.update({kind: len(stats.get(kind, ())) for kind in ("passed", "skipped")})
            figures["failures"] = [test.nodeid for kind in ("failed", "error") for test in stats.get(kind, ())]

    options = ["-q", "-p", "no:cacheprovider", "--basetemp", str(bench.folder / f"tests-{os.getpid()}")]
    if status := pytest.main([*options, *(str(TESTS / path) for path in paths), "-k", few * bench.small], [Tally()]):
        raise AssertionError(f"pytest ended with status {status}")


def kernel_tests(bench, figures):
    _tests(bench, figures, ["backends/cuda/test_triton.py", "backends/test_varlen.py"], "swiglu and 24")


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
    assert figures["flash_attention"] or bench.small, "FlashAttention failed the start-up check"


def step(bench, figures):
    """GRPO through `Trainer`, with default settings."""
    settings = {
        "model": bench.model,
        "data": bench.rows(),
        "reward": alternating,
        "method": "grpo",
        "out": bench.folder / "run",
        "engine": {"device": bench.device},
    } | {"steps": STEPS, "prompts": bench.groups, "samples": SAMPLES, "max_tokens": bench.max_tokens, "lr": LR}
    with prepare(config := Config.build(settings, None)) as job:
        figures["estimated_gib"] = round(estimate_memory(job, Machine.here(config.engine)).peak / GIB, 2)
    with mock.patch.object(Recorder, "finish"):  # saving would take longer than training
        rows = Trainer(**settings).train().metrics
    figures["peak_gib"] = round(bench.peak_gib(), 2)
    figures["step_seconds"] = round(fmean(row["step_time"] for row in rows[1:]), 3)
    for key in ("seconds/sample", "seconds/learn", "tokens/generated"):
        figures[key] = round(fmean(row[key] - earlier[key] for earlier, row in itertools.pairwise(rows)), 3)
    figures["gap_to_learner"] = max(row["sampling/sampling_logp_difference/mean"] for row in rows)
    figures["kernels"] = json.loads((bench.folder / "run/run.json").read_text())["kernels"]
    if not bench.small:
        assert figures["kernels"] == "triton", "the fastest kernels failed the start-up check"
        assert abs(figures["estimated_gib"] / figures["peak_gib"] - 1) <= 0.15, "the estimate is off by over 15%"
