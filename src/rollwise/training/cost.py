"""The time and the disk that a run will take, from the model's shape and a short measurement of this machine."""

import math
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch

from rollwise.config.config import Config
from rollwise.evaluation.measure import subset
from rollwise.ledger import COMPUTE_PER_TOKEN
from rollwise.models.loading import outline
from rollwise.models.memory import GIB, choose_device, choose_dtype
from rollwise.models.settings import EngineSettings
from rollwise.models.size import active_weights
from rollwise.rollout.demonstrations import SupervisedTask
from rollwise.training.footprint import stored_bytes
from rollwise.training.job import Job

_PROMPTS_MEASURED = 64
_SHORT = 16  # a short answer has this many times fewer tokens than the limit
_CALL_SECONDS = 2e-4  # of Python, for one layer in one pass
_OPTIMISER_TRAFFIC = 3  # a step moves the bytes of a checkpoint about this often


@dataclass(frozen=True)
class Speed:
    flops: float
    bandwidth: float
    """Bytes read in a second."""
    itemsize: int

    @classmethod
    def measure(cls, engine: EngineSettings, model_config: Any = None) -> Self:
        """A product with many rows is bound by arithmetic, and one with a single row by reading the weights."""
        device = choose_device(engine)
        dtype = choose_dtype(engine, device, model_config)
        size = 1024 if device.type == "cpu" else 4096
        weights = torch.ones(16 * size, size, device=device, dtype=dtype)
        square = weights[:size]
        rows = weights[: size // 2]
        threads = torch.get_num_threads()
        torch.set_num_threads(engine.threads or threads)
        try:
            flops = 2 * len(rows) * square.numel() / _seconds_for(rows, square)
            return cls(flops, weights.nbytes / _seconds_for(weights[:1], weights), dtype.itemsize)
        finally:
            torch.set_num_threads(threads)


def _seconds_for(rows: torch.Tensor, weights: torch.Tensor) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        torch.nn.functional.linear(rows, weights)[0, 0].item()  # which waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times)


class Cost:
    """If all answers differ and are trained. It leaves out rewards, tools, start-up and updates on stored answers."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._config = job.config
        model = outline(job.model_config, job.pictures != "none", job.config.engine.trust_remote_code)
        self._text = model.config.get_text_config()
        self._active = active_weights(model)
        self._teacher_size = active_weights(job.teacher) / self._active if job.teacher else 0
        self._prompt, self._shared = _prompt_tokens(job)
        self.checkpoint, self._model = stored_bytes(job.config, model)

    def seconds(self, speed: Speed, length: float, devices: int = 1, tokens: float | None = None) -> float:
        """For answers of this length. `tokens` is a budget in place of the run's own."""
        speed = replace(speed, flops=devices * speed.flops)
        config = self._config
        prompts = config.problems_per_step
        sampled = self._sampled(length)
        trained = self._prefilled(prompts) + (2 * sampled if config.replay.enabled else sampled)
        backward = 1 if config.lora.rank else 2  # frozen weights need no gradient
        passes = config.optim.passes * (1 + backward) + bool(config.loss.kl) + self._teacher_size
        updates = config.optim.passes * config.optim.mini_batches
        step = passes * self._forward(speed, trained, length)
        step += updates * _OPTIMISER_TRAFFIC * self.checkpoint / speed.bandwidth
        if sampled:
            step += self._sampling(speed, prompts, config.most_answers, length)
        steps = tokens / sampled if tokens else min(self._steps(length), self._job.budget.seconds / step)
        return steps * step + self._evaluating(speed, steps, length)

    def tokens(self, length: float) -> float:
        """Those that the run generates."""
        return self._steps(length) * self._sampled(length)

    def disk(self, *, at_end: bool = False) -> float:
        """The most bytes of the model, the checkpoints that stay and the best; and until the end, one being written."""
        config = self._config
        steps = self._steps(max(config.max_tokens / _SHORT, 1))
        wanted = steps // config.checkpoint_every if config.checkpoint_every and steps < math.inf else 0
        kept = config.checkpoint.keep or max(wanted + self._evaluations(steps), 1)
        checkpoints = kept + (self._job.held_out is not None) + (self._job.aside is not None) + (not at_end)
        return math.ceil(min(checkpoints, steps)) * self.checkpoint + self._model

    def _prefilled(self, prompts: int) -> float:
        return self._shared + prompts * (self._prompt - self._shared)

    def _sampled(self, length: float) -> float:
        """Tokens in a step."""
        config = self._config
        return 0 if config.supervised else config.problems_per_step * config.most_answers * length

    def _steps(self, length: float) -> float:
        """Infinite if only the clock ends the run."""
        budget = self._job.budget
        prompts = self._config.problems_per_step
        sampled = self._sampled(length)
        compute = (COMPUTE_PER_TOKEN + self._teacher_size) * (self._prefilled(prompts) + sampled)
        by_tokens = budget.tokens / sampled if sampled else math.inf
        return max(min(budget.most_steps(prompts) or math.inf, by_tokens, budget.compute / compute), 1)

    def _evaluations(self, steps: float) -> float:
        """After the one at the start."""
        settings = self._config.eval
        if self._job.held_out is None:
            return 0
        by_steps = steps // settings.every if settings.every and steps < math.inf else 0
        return min((settings.points or 1) + by_steps, steps)

    def _evaluating(self, speed: Speed, steps: float, length: float) -> float:
        if self._job.held_out is None:
            return 0
        config = self._config
        problems = len(self._job.held_out.problems)
        seconds = (1 + self._evaluations(steps)) * self._sampling(speed, problems, config.eval.samples, length)
        if config.controls.enabled:
            greedy = 2 if config.controls.brief else 4
            seconds += greedy * self._sampling(speed, problems, 1, length)
        if config.controls.enabled and config.controls.samples and not config.controls.brief:
            seconds += 2 * self._sampling(speed, problems, config.controls.samples, length)
        return seconds

    def _sampling(self, speed: Speed, prompts: int, answers: int, length: float) -> float:
        calls: float = self._text.num_hidden_layers * _CALL_SECONDS
        one_step = self._active * speed.itemsize / speed.bandwidth + calls
        return self._forward(speed, self._prefilled(prompts) + prompts * answers * length, length) + length * one_step

    def _forward(self, speed: Speed, tokens: float, length: float) -> float:
        attention = 2 * self._text.num_hidden_layers * self._text.hidden_size * (self._prompt + length / 2)
        return float(2 * tokens * (self._active + attention) / speed.flops)


def usual_lengths(config: Config) -> list[float]:
    """How long answers are is not known beforehand, so time is given for the limit and for short ones."""
    short = config.max_tokens // _SHORT
    return [config.max_tokens, short] if short > 1 and not config.supervised else [config.max_tokens]


def time_in_words(seconds: Mapping[float, float], config: Config) -> str:
    """`seconds` are by the length of answers."""
    if config.supervised:
        return f"Estimated time: {_duration(max(seconds.values()))}."
    cases = (f"{_duration(total)} if answers have {length:,.0f} tokens" for length, total in seconds.items())
    return f"Estimated time: {', and '.join(cases)}."


def disk_in_words(needed: float, out: Path | None) -> str:
    """`out` is the folder, if it is on this machine."""
    words = f"Estimated disk: up to {_size(needed)} for checkpoints and the final weights"
    if out is None:
        return f"{words}."
    free = shutil.disk_usage(next(place for place in (out, *out.absolute().parents) if place.exists())).free
    remedy = " Lower checkpoint.keep, or choose another --out." if needed > free else ""
    return f"{words}, of {_size(free)} free.{remedy}"


def _duration(seconds: float) -> str:
    for name, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {name}"
    return f"{max(seconds, 2):.0f} seconds"


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{math.ceil(size / 2**20):,} MiB"


def _prompt_tokens(job: Job) -> tuple[float, int]:
    """Those of the mean prompt, or of a whole supervised row; and those that all prompts begin with."""
    task = job.task
    if isinstance(task, SupervisedTask):
        rows = subset(task.demonstrations, _PROMPTS_MEASURED, 0)
        sequences = [[token for piece in row.pieces for token in piece.tokens.tolist()] for row in rows]
    else:
        sequences = [task.prompter.encode(problem) for problem in subset(task.problems, _PROMPTS_MEASURED, 0)]
    return fmean(map(len, sequences)), len(os.path.commonprefix(sequences))  # noqa: RUF071 (tokens, not paths)
