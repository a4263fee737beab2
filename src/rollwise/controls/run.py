"""Evaluating a finished run's model beside the untrained one at its best, on the run's held-out problems."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from rollwise.controls.examples import Example, with_examples
from rollwise.controls.share import affordable
from rollwise.evaluation.evaluator import Evaluator, UnjudgedError
from rollwise.evaluation.measure import Decoding, subset, units
from rollwise.evaluation.protocol import in_words, stated
from rollwise.evaluation.statistics import (
    LEAST_JUDGED,
    Outcomes,
    mean_reward,
    paired,
    paired_rewards,
    shares,
    summarise,
)
from rollwise.plugins import plain_value
from rollwise.rewards.scorer import TrainerState
from rollwise.rollout.assembly import context_length
from rollwise.rollout.task import Task
from rollwise.runs.controls import FORMAT, control_responses, decide
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.storage.records import write_json
from rollwise.training.evaluations import stored_evaluator
from rollwise.training.job import Job

_LIMIT_FACTOR = 8  # the untrained model gets this many times the held-out length limit
_TRIES = 8  # training problems that the trained model answers for each example, in one round
_ROUNDS = 4
_GREEDY = ("before", "room", "examples", "after")


def run_controls(job: Job, folder: RunFolder, say: Callable[[str], None], reuse: bool = False) -> dict[str, Any]:
    """Write `controls.json`, and return what it holds. The two models are in memory one after the other.

    `reuse` takes the run's own first and last responses, for a caller who knows that they are greedy and current.
    """
    controls = _Controls(job, folder, say, reuse)
    say(f"Controls, under the run's protocol: {in_words(_stated_protocol(job))}.")
    try:
        controls.evaluate_trained()
        controls.evaluate_untrained()
        findings = controls.findings()
    except UnjudgedError as error:
        raise UnjudgedError(f"{error} Once it works, run: rollwise controls {folder.path}") from error
    write_json(folder.controls, findings)
    return findings


def _stated_protocol(job: Job) -> dict[str, Any]:
    return stated(job.protocol | {"reward": list(dict.fromkeys(plain_value(job.config.all_rewards)))})


class _Controls:
    """The evaluations by name: `before`, `room`, `examples` and `after` are greedy."""

    def __init__(self, job: Job, folder: RunFolder, say: Callable[[str], None], reuse: bool) -> None:
        assert job.held_out is not None
        self._job = job
        self._folder = folder
        self._say = say
        self._reuse = reuse
        self._held_out = job.held_out
        self._greedy = job.decoding.greedy
        self._full_room = job.config.controls.max_tokens or _LIMIT_FACTOR * self._greedy.max_tokens
        self._settings = job.config.controls.model_copy(update={"max_tokens": self._full_room})
        if self._settings.brief:
            self._settings = affordable(job, folder, self._full_room)
        self._step = folder.model_step()
        self._outcomes: dict[str, Outcomes] = {}
        self._limits: dict[str, int] = {}
        self._examples: list[Example] = []
        self._notes: list[str] = []

    def evaluate_trained(self) -> None:
        self._say("Controls: the trained model ...")
        with stored_evaluator(self._job, self._folder, trained=True) as evaluator:
            self._evaluate(evaluator, "after", self._held_out, self._greedy, known=self._responses_of_run(self._step))
            self._sample(evaluator, "after", self._held_out)
            self._examples = self._find_examples(evaluator)

    def evaluate_untrained(self) -> None:
        self._say("Controls: the untrained model ...")
        tasks = {"before": self._held_out, "room": self._held_out}
        with stored_evaluator(self._job, self._folder, trained=False) as evaluator:
            self._evaluate(evaluator, "before", self._held_out, self._greedy, known=self._responses_of_run(0))
            finished = [row for row in self._journal("before").read() if not row["truncated"]]
            with_room = self._with_more_room(self._held_out)
            if with_room != self._greedy or not self._settings.brief:
                self._evaluate(evaluator, "room", self._held_out, with_room, known=finished)
            if few_shot := self._few_shot_task():
                self._say("Controls: the untrained model with examples ...")
                tasks["examples"] = few_shot
                self._evaluate(evaluator, "examples", few_shot, self._with_more_room(few_shot))
            best = self._best()
            if self._settings.samples:
                self._say(f"Controls: pass@{self._settings.samples} of the best control ...")
            self._sample(evaluator, best, tasks[best])

    def findings(self) -> dict[str, Any]:
        best = self._best()
        outcomes = self._greedy_outcomes()
        all_problems = units(self._held_out.problems)
        problems = [all_problems[index] for index in self._judged()]
        greedy = {name: _figures(own, problems) | {"max_tokens": self._limits[name]} for name, own in outcomes.items()}
        if unjudged := len(all_problems) - len(problems):
            self._notes.append(
                f"{unjudged:,} more problems are left out of every row, since the reward failed on them."
            )
        longest = "room" if best == "before" and "room" in greedy else best
        if (cut := greedy[longest]["truncated"]) > 0.1:
            self._notes.append(f"{cut:.0%} of that control's answers are still cut off; controls.max_tokens adds room.")
        self._notes += self._what_was_spared()
        findings = {
            "format": FORMAT,
            "step": self._step,
            "problems": len(problems),
            "greedy": greedy,
            "best": best,
            "gain": paired(outcomes["after"], outcomes[best], problems),
            "change": paired(outcomes["after"], outcomes["before"], problems),
            "sampled": self._sampled_findings(best, all_problems) if self._settings.samples else None,
            "reward": _reward_findings(outcomes, problems),
            "examples": [{"prompt": each.problem.prompt, "response": each.response} for each in self._examples],
            "notes": self._notes,
        }
        return findings | {"verdict": decide(findings)}

    def _what_was_spared(self) -> list[str]:
        spared = []
        if self._settings.max_tokens != self._full_room:
            spared.append("less room to finish")
        if self._settings.samples != self._job.config.controls.samples:
            spared.append("no pass@k")
        if not spared:
            return []
        return [f"To save time, these controls have {' and '.join(spared)}. `rollwise controls RUN` runs them in full."]

    def _sampled_findings(self, best: str, problems: Sequence[str]) -> dict[str, Any]:
        before = self._outcomes[f"{best}-sampled"]
        after = self._outcomes["after-sampled"]
        return {
            "k": self._settings.samples,
            "temperature": self._job.config.sampling.temperature,
            "accuracy": _compared(before, after, problems),
            "pass_at_k": _compared(_best_of_each(before), _best_of_each(after), problems),
        }

    def _best(self) -> str:
        """Of controls that tie, the plainest."""
        controls = {name: own for name, own in self._greedy_outcomes().items() if name != "after"}
        return max(controls, key=lambda name: fmean(shares(controls[name])))

    def _greedy_outcomes(self) -> dict[str, Outcomes]:
        judged = self._judged()
        return {name: [self._outcomes[name][index] for index in judged] for name in _GREEDY if name in self._outcomes}

    def _judged(self) -> list[int]:
        """The problems on which no greedy answer was left out, so that all rows compare."""
        rows = [self._outcomes[name] for name in _GREEDY if name in self._outcomes]
        count = len(self._held_out.problems)
        judged = [index for index in range(count) if not any(row[index][0].left_out for row in rows)]
        if len(judged) < LEAST_JUDGED * count:
            raise UnjudgedError(
                f"The reward failed on {count - len(judged):,} of {count:,} held-out problems, "
                "which is too many for a verdict."
            )
        return judged

    def _find_examples(self, evaluator: Evaluator) -> list[Example]:
        """The trained model's finished greedy answers to training problems: right ones, or else the best rewarded."""
        task = self._job.task
        wanted = self._settings.examples
        if not wanted:
            return []
        if task.environment:
            self._notes.append("There is no control with examples, since an agent's episodes cannot be shown as such.")
            return []
        is_judged = task.scorer.has_rewards
        if not is_judged:
            self._notes.append("The examples may be wrong, since no reward judges this run's training problems.")
        right: dict[str, Example] = {}
        wrong: dict[str, tuple[float, Example]] = {}
        decoding = replace(self._greedy, max_tokens=self._job.config.max_tokens)
        for attempt in range(_ROUNDS):
            problems = subset(task.problems, _TRIES * wanted, decoding.seed + attempt)
            tried = replace(task, problems=problems)
            self._evaluate(evaluator, "training", tried, decoding)
            for row in self._journal("training").read():
                if row["truncated"] or (is_judged and row["reward"] is None):
                    continue
                response = replace(tried.empty_response(row["index"]), text=row["response"])
                example = Example(response.problem, response.text, response.message)
                if row["correct"] or not is_judged:
                    right[response.problem.identity] = example
                else:
                    wrong[response.problem.identity] = row["reward"], example
            if len(right) >= wanted:
                break
        if right:
            return subset(list(right.values()), wanted, decoding.seed)
        if any(reward > 0 for reward, _ in wrong.values()) or len({reward for reward, _ in wrong.values()}) > 1:
            self._notes.append("The examples are the trained model's best rewarded answers, since none was right.")
            return [example for _, example in sorted(wrong.values(), key=lambda pair: -pair[0])[:wanted]]
        self._notes.append("There is no control with examples: the trained model finished none that was right.")
        return []

    def _few_shot_task(self) -> Task | None:
        """With as many of the examples as leave the held-out limit free in the model's context."""
        while self._examples:
            task = with_examples(self._held_out, self._examples)
            if self._with_more_room(task).max_tokens >= self._greedy.max_tokens:
                return task
            self._examples.pop()
            if not self._examples:
                self._notes.append("There is no control with examples, since none fits the model's context.")
        return None

    def _with_more_room(self, task: Task) -> Decoding:
        limit = self._greedy.max_tokens
        room = max(self._settings.max_tokens or 0, limit)
        context = context_length(self._job.model_config)
        if context and context > 0:
            room = min(room, context - task.longest_prompt - self._job.config.observed_tokens)
        return replace(self._greedy, max_tokens=room)

    def _sample(self, evaluator: Evaluator, name: str, task: Task) -> None:
        if k := self._settings.samples:
            temperature = self._job.config.sampling.temperature
            limit = self._limits[name] if name == "after" else self._with_more_room(task).max_tokens
            decoding = replace(self._greedy, samples=k, temperature=temperature, max_tokens=limit)
            self._evaluate(evaluator, f"{name}-sampled", task, decoding)

    def _evaluate(
        self, evaluator: Evaluator, name: str, task: Task, decoding: Decoding, known: Sequence[dict[str, Any]] = ()
    ) -> None:
        """`known` responses are scored, and not sampled again."""
        journal = self._journal(name)
        journal.path.parent.mkdir(exist_ok=True)
        journal.replace(known)
        state = TrainerState(self._step, self._step)
        self._outcomes[name] = evaluator.evaluate(task, decoding, journal, state)
        self._limits[name] = decoding.max_tokens

    def _responses_of_run(self, step: int) -> list[dict[str, Any]]:
        return Journal(self._folder.responses(step)).read() if self._reuse else []

    def _journal(self, name: str) -> Journal:
        return Journal(control_responses(self._folder, name))


def _figures(outcomes: Outcomes, problems: Sequence[str]) -> dict[str, float]:
    summary = summarise(outcomes, problems)
    return {key: summary[key] for key in ("accuracy", "low", "high", "truncated", "mean_length")}


def _reward_findings(greedy: Mapping[str, Outcomes], problems: Sequence[str]) -> dict[str, Any] | None:
    """Of the mean reward, where that says more than right or wrong. Its best control may be another than accuracy's."""
    scored = [i for i in range(len(problems)) if all(row[i][0].reward is not None for row in greedy.values())]
    rows = {name: [row[index] for index in scored] for name, row in greedy.items()}
    samples = [sample for row in rows.values() for problem in row for sample in problem]
    if len({sample.reward for sample in samples}) <= len({sample.correct for sample in samples}):
        return None
    after = rows.pop("after")
    best = max(rows.values(), key=mean_reward)
    own = [problems[index] for index in scored]
    return {
        "before": mean_reward(rows["before"]),
        "control": mean_reward(best),
        "after": mean_reward(after),
        "gain": paired_rewards(after, best, own),
        "change": paired_rewards(after, rows["before"], own),
    }


def _compared(before: Outcomes, after: Outcomes, problems: Sequence[str]) -> dict[str, Any]:
    return {"before": fmean(shares(before)), "after": fmean(shares(after))} | paired(after, before, problems)


def _best_of_each(outcomes: Outcomes) -> Outcomes:
    """One sample for each problem, and a right one if there is any. Their accuracy is pass@k."""
    return [[max(samples, key=lambda sample: (sample.correct, not sample.left_out))] for samples in outcomes]
