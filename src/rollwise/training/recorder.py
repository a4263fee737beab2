"""What a run says of each step and of its end: in its folder, in the terminal, and to loggers and callbacks."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rollwise.algorithms.metrics import answer_metrics
from rollwise.data.labels import labels
from rollwise.data.messages import prompt_text
from rollwise.data.problem import Problem
from rollwise.plugins import exit_as_error
from rollwise.rollout.judge import Answer
from rollwise.runs.advice import Advisor
from rollwise.runs.inspection.attempts import attempt
from rollwise.runs.report.graph import describe, most_telling
from rollwise.runs.report.run import write_run_report
from rollwise.training.evaluations import Evaluations
from rollwise.training.open_run import OpenRun
from rollwise.training.saver import Saver
from rollwise.tree import Segment, Tree

log = logging.getLogger(__name__)

_OF_EACH_PART = ("reward", "accuracy", "frac_reward_zero_std", "completions/mean_length")


class Recorder:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._state = run.state
        self._advisor = Advisor(run.job.config, run.job.task.scorer)
        self.evaluations = Evaluations(run)
        self.saver = Saver(run)

    @property
    def is_over(self) -> bool:
        return self._run.is_over

    @contextmanager
    def step(self) -> Iterator[None]:
        self._run.callbacks.begin_step()
        with self._state.attempt(), exit_as_error("The method"):
            yield

    def log_step(self, metrics: Mapping[str, Any]) -> None:
        run = self._run
        job = run.job
        state = self._state
        metrics = {**metrics, **_part_metrics(state.batch.trees, job.task.problems)}
        row = {"step": state.progress.step, "epoch": state.for_rewards.epoch, **metrics, **job.ledger.totals()}
        row |= {name: value for name, value in job.task.scorer.take_metrics().items() if name not in row}
        run.log(row)
        judged = state.judge.judged
        logged = _across_prompts(judged, job.config.log.samples)
        samples = self._samples(range(len(judged)) if job.config.callbacks else logged)
        run.folder.samples.append(samples[place] for place in logged)
        if logged:
            run.folder.attempts.append(self._attempts())
        if job.config.graph.enabled and job.config.log.samples and state.batch.groups:
            run.folder.graphs.append([self._graph()])
        run.display.step(row, min(state.spent, 1), state.progress.seconds)
        self._advisor.observe(row, last=state.spent >= 1)
        run.callbacks.end_step(row, list(samples.values()))

    def finish(self) -> None:
        run = self._run
        step = self._state.progress.step
        self.saver.save_final_model()
        if self._state.spent < 1:
            run.display.say(
                f"A callback has stopped the run after step {step}. "
                "To train on, resume it without that callback, or with another number of steps."
            )
        if step:
            write_run_report(run.folder)
        self._describe_models()
        run.callbacks.end()

    def _describe_models(self) -> None:
        folder = self._run.folder
        say = self._run.display.say
        progress = self._state.progress
        saved_step = folder.model_step()
        if not self._state.policy.version:
            log.warning("No update was ever taken, so the saved model is the one that the run started from.")
        which = "trained" if self._state.policy.version else "unchanged"
        say(f"The {which} model is in {folder.model}, beside report.html")
        if saved_step != progress.step:
            say(f"It has the weights of step {saved_step}, the best by metric_for_best_model.")
        elif progress.best_by_metric and progress.best_by_metric != progress.best_step:
            say(f"The best checkpoint by metric_for_best_model is {folder.checkpoints.path(progress.best_by_metric)}")
        say(f"To see what it still gets wrong: rollwise inspect {shlex.quote(str(folder.path))}")
        for finding in self.evaluations.better_models(saved_step):
            log.warning("%s", finding)

    def _samples(self, places: Sequence[int]) -> dict[int, dict[str, Any]]:
        """By their places among the step's answers."""
        task = self._run.job.task
        judged = self._state.judge.judged
        extras = {name: column for name, column in task.scorer.take_extras().items() if len(column) == len(judged)}
        samples = {}
        for place, response in zip(places, task.responses([judged[place] for place in places]), strict=True):
            tree, leaf = judged[place]
            samples[place] = {name: column[place] for name, column in extras.items()} | {
                "step": self._state.progress.step,
                "problem": tree.problem,
                "prompt": response.problem.prompt,
                "answer": response.problem.answer,
                **labels(response.problem),
                "response": task.transcript(leaf),
                "reward": leaf.reward,
                "correct": leaf.correct if task.scorer.has_rewards else None,
                "parts": leaf.parts,
                "failure": leaf.failure,
                "truncated": response.truncated,
                "in_reasoning": response.in_reasoning,
            }
        return samples

    def _attempts(self) -> Iterator[dict[str, Any]]:
        """Of all problems that the step drew, also those whose groups were not trained on."""
        leaves: dict[int, list[Segment]] = defaultdict(list)
        for tree, leaf in self._state.judge.judged:
            if leaf.is_judged:
                leaves[tree.problem].append(leaf)
        for problem, own in leaves.items():
            yield attempt(self._run.job.task, self._state.progress.step, problem, own)

    def _graph(self) -> dict[str, Any]:
        task = self._run.job.task
        group = most_telling(self._state.batch.groups)
        prompt = prompt_text(task.problems[group.tree.problem].prompt)
        return {"step": self._state.progress.step, "prompt": prompt, "edges": describe(group, task.tokenizer.decode)}


def _across_prompts(answers: Sequence[Answer], count: int) -> list[int]:
    """The places of `count` answers: the first to each prompt, then the second to each, and so on."""
    earlier: Counter[int] = Counter()
    turns = []
    for tree, _ in answers:
        turns.append(earlier[tree.problem])
        earlier[tree.problem] += 1
    by_turn = sorted(range(len(answers)), key=turns.__getitem__)
    return sorted(by_turn[:count])


def _part_metrics(trees: Sequence[Tree], problems: Sequence[Problem]) -> dict[str, float]:
    """Of the parts that a step drew from."""
    metrics: dict[str, float] = {}
    for name in sorted({problems[tree.problem].part for tree in trees} - {""}):
        own = [tree for tree in trees if problems[tree.problem].part == name]
        metrics[f"mixture/{name}/prompts"] = len(own)
        if any(tree.leaves() for tree in own):  # sft samples no answers
            measured = answer_metrics(own)
            metrics |= {f"mixture/{name}/{key}": measured[key] for key in _OF_EACH_PART}
    return metrics
