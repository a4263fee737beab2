"""Users' reward functions, called as TRL or verl would call them, and the rewards of their environments."""

import copy
import functools
import inspect
import logging
import math
import numbers
import re
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from rollwise.data.messages import prompt_text
from rollwise.data.problem import Message, Problem
from rollwise.errors import RollwiseError, suggest
from rollwise.execution.faults import Failure
from rollwise.rewards import signatures
from rollwise.rewards.base import Failed, Log, Outcome, Response, Reward, RewardError, TrainerState
from rollwise.rewards.calls import Caller, as_failed

logger = logging.getLogger(__name__)

Form = Literal["text", "messages"] | None  # None is the form of the problem's prompt

_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_MESSAGE_LISTS = re.compile(r"(?:(?:typing\.)?list\[){2}[^|]*\]\]", re.IGNORECASE)
_WANTED_MESSAGES = re.compile(r"string indices must be integers|'str' object has no attribute '(?:get|items|keys)'")
_WANTED_TEXT = re.compile(r"'list' object has no attribute|(?:got|not) '?list\b")


class UserFunction(Reward):
    def __init__(self, name: str, function: Callable[..., Any], caller: Caller, log: Log) -> None:
        self._name = name
        self._function = function
        self._caller = caller
        self._log = log
        self._parameters = inspect.signature(function).parameters
        self._code = signatures.code_of(function)
        self._has_given_nan = False

    @abstractmethod
    def why_always_zero(self) -> str | None:
        """What the function may be missing, if it gives nothing but 0."""

    def _require(self, offered: Collection[str], note: str = "") -> None:
        for name in signatures.required(self._parameters):
            if name not in offered:
                raise RollwiseError(
                    f"The reward '{self._name}' requires the argument '{name}', which no column of the data "
                    f"gives.{suggest(name, offered)} It can have: {', '.join(offered)}.{note}"
                )

    def _bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        if not signatures.takes_any_keyword(self._parameters):
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        return functools.partial(self._function, **arguments)

    def _read_batch(self, results: Any, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        if isinstance(results, Failed):
            if results.by_response and len(responses) > 1:  # find the responses that caused it, and spare the others
                return [outcome for response in responses for outcome in self.score([response], state)]
            return [results.outcome()] * len(responses)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple):
            raise self._broken(f"{reprlib.repr(results)}, not a list with one value for each completion")
        if len(results) != len(responses):
            raise self._broken(f"a list of length {len(results)} for {len(responses)} completions")
        return [self._read(result, response) for result, response in zip(results, responses, strict=True)]

    def _read(self, result: Any, response: Response) -> Outcome:
        if result is None:
            return Outcome(None)
        try:
            number = math.inf if isinstance(result, str | bytes) else float(result)
        except (TypeError, ValueError, OverflowError):
            number = math.inf
        if math.isinf(number):
            where = f" to {response.problem.where}" if response.problem.where else ""
            raise self._broken(
                f"{reprlib.repr(result)} for the response {reprlib.repr(response.text)}{where}. "
                "A reward is a finite number, or None to skip the response"
            )
        if math.isnan(number):
            self._count_nan()
            return Outcome(None)
        return Outcome(number)

    def _count_nan(self) -> None:
        metric = f"rewards/{self._name}/nans"
        self._log.counts[metric] += 1
        if not self._has_given_nan:
            self._has_given_nan = True
            logger.warning(
                "The reward '%s' gave NaN, which skips an answer as None does. %s counts.", self._name, metric
            )

    def _broken(self, returned: str) -> RewardError:
        source = f" ({self._code.co_filename}, line {self._code.co_firstlineno})" if self._code else ""
        return RewardError(f"The reward '{self._name}'{source} returned {returned}.")


class TrlFunction(UserFunction):
    """Called once a batch, by keyword, with one list entry a response."""

    def __init__(self, name: str, function: Callable[..., Any], caller: Caller, log: Log) -> None:
        super().__init__(name, function, caller, log)
        self._columns: set[str] = set()
        """All that were seen, since a batch may lack a column that only some rows have."""
        annotation = getattr(self._parameters.get("completions"), "annotation", "")
        self._forms: tuple[Form, Form] = (None, "messages" if _MESSAGE_LISTS.fullmatch(str(annotation)) else None)
        """Of prompts and of completions."""
        self._has_worked = False
        self._has_had_text = False

    def check(self, problems: Sequence[Problem]) -> None:
        if problems:
            names = _column_names(problems)
            note = " The response comes as `completions`, a list, or in verl's style as `solution_str`."
            self._require([*_TRL_ARGUMENTS, *names, "environments"], "" if "completions" in self._parameters else note)
            self._columns.update(names)

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        self._columns.update(_column_names([response.problem for response in responses]))
        results = self._call(responses, state, self._forms)
        if isinstance(results, Failed) and not self._has_worked:
            results = self._in_another_form(results, responses, state)
        self._has_worked |= not isinstance(results, Failed)
        self._has_had_text |= isinstance(_completion(responses[0], self._forms[1]), str)
        return self._read_batch(results, responses, state)

    def why_always_zero(self) -> str | None:
        if self._has_had_text and signatures.mentions(self._code, "content"):
            return "If it reads messages, annotate `completions: list[list[dict]]`: for text prompts it gets text."
        return None

    def _in_another_form(self, failed: Failed, responses: Sequence[Response], state: TrainerState) -> Any:
        """A function written for chat data may meet plain text, or the other way round."""
        error = failed.detail.rpartition("\n")[2]
        met_empty_text = "string index out of range" in error and signatures.mentions(self._code, "content")
        wanted: Form = "messages" if met_empty_text or _WANTED_MESSAGES.search(error) else None
        wanted = wanted or ("text" if _WANTED_TEXT.search(error) else None)
        if not wanted or all(isinstance(each.problem.prompt, str) == (wanted == "text") for each in responses):
            return failed
        for forms in ((None, wanted), (wanted, wanted)):
            if not isinstance(results := self._call(responses, state, forms), Failed):
                self._forms = forms
                return results
        return failed

    def _call(self, responses: Sequence[Response], state: TrainerState, forms: tuple[Form, Form]) -> Any:
        problems = [response.problem for response in responses]
        logs: list[Log] = []

        def call() -> Any:
            """What a try that fails has logged, or changed in its arguments, does not count."""
            logs.append(Log())
            arguments: dict[str, Any] = {
                name: [_column(problem, name) for problem in problems] for name in sorted(self._columns)
            }
            arguments.update(
                prompts=[_prompt(problem, forms[0]) for problem in problems],
                completions=[_completion(response, forms[1]) for response in responses],
                completion_ids=[list(response.token_ids) for response in responses],
                trainer_state=state,
                log_metric=logs[-1].metric,
                log_extra=logs[-1].extra,
            )
            if responses[0].environment is not None:
                arguments["environments"] = [response.environment for response in responses]
            return self._bind(arguments)()

        [results] = self._caller.run([call])
        if not isinstance(results, Failed):
            self._log.absorb(logs[-1])
        return results


class VerlFunction(UserFunction):
    """Called once a response, or with lists once a batch. A result is a number, or a dict of `score` and metrics."""

    def __init__(self, name: str, function: Callable[..., Any], caller: Caller, log: Log, with_prompt: bool) -> None:
        super().__init__(name, function, caller, log)
        self._with_prompt = with_prompt
        self._response = signatures.response_parameter(self._parameters) or ""
        self._suffix = "s" if signatures.is_batched(self._parameters, self._response) else ""

    def check(self, problems: Sequence[Problem]) -> None:
        names = [*_VERL_ARGUMENTS, "prompt"]
        golds = [name for name in self._parameters if name.removesuffix(self._suffix) in signatures.GOLD_NAMES]
        offered = [*(name + self._suffix for name in names), self._response, *golds, *_column_names(problems)]
        if problems:
            self._require(dict.fromkeys(offered))

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        rows = [self._arguments(response) for response in responses]
        if self._suffix:
            [results] = self._caller.run([self._bind({name: [row[name] for row in rows] for name in rows[0]})])
        else:
            results = self._caller.run([self._bind(row) for row in rows])
        return self._read_batch(results, responses, state)

    def why_always_zero(self) -> str | None:
        if self._with_prompt:
            return None
        return (
            "If it expects the prompt before the response, as TinyZero's and Search-R1's scorers do, "
            "give --rewards.with-prompt."
        )

    def _arguments(self, response: Response) -> dict[str, Any]:
        """verl's four, and whatever else the function requires: under other names, or from columns."""
        problem = response.problem
        prompt = prompt_text(problem.prompt) if response.rendered is None else response.rendered
        text = prompt + response.whole if self._with_prompt else response.whole
        usual = _verl_arguments(problem, text)
        arguments = {name + self._suffix: value for name, value in usual.items()}
        arguments[self._response] = text
        if self._response.startswith("reward_input"):  # EasyR1's
            arguments[self._response] = usual | {"response": text, "response_length": len(response.token_ids)}
        known = dict.fromkeys(signatures.GOLD_NAMES, usual["ground_truth"]) | {"prompt": prompt}
        for name in signatures.required(self._parameters):
            arguments.setdefault(name, problem.columns.get(name, known.get(name.removesuffix(self._suffix))))
        return arguments

    def _read(self, result: Any, response: Response) -> Outcome:
        if isinstance(result, Failed):
            return result.outcome()
        if isinstance(result, tuple) and result:  # verl takes the first, and the rest are details
            result = result[0]
        if not isinstance(result, Mapping):
            return super()._read(result, response)
        total = next((key for key in ("score", "overall") if key in result), None)  # the second is EasyR1's
        if total is None:
            raise self._broken(f"a dict without the key 'score': {reprlib.repr(result)}")
        for key, value in result.items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if key != total and isinstance(number, numbers.Real):
                self._log.metric(f"rewards/{self._name}/{key}", float(number))
        return super()._read(result[total], response)


class EnvironmentReward(Reward):
    """The reward `environment`: what `get_reward` of an episode's own instance gave."""

    def score(self, responses: Sequence[Response], state: TrainerState) -> list[Outcome]:
        if any(response.environment is None for response in responses):
            raise RewardError("The reward 'environment' scores only episodes in an environment with state.")
        return [_environment_outcome(response.environment_reward) for response in responses]


def adapt(name: str, function: Callable[..., Any], caller: Caller, log: Log, with_prompt: bool) -> UserFunction:
    if signatures.response_parameter(inspect.signature(function).parameters):
        return VerlFunction(name, function, caller, log, with_prompt)
    return TrlFunction(name, function, caller, log)


def _environment_outcome(given: object) -> Outcome:
    if isinstance(given, Failure):
        return as_failed(given).outcome()
    value = getattr(given, "item", lambda: given)()  # NumPy's and PyTorch's scalars
    if value is None:
        return Outcome(None)
    if not isinstance(value, numbers.Real) or math.isinf(value):
        raise RewardError(f"get_reward returned {given!r:.60}. A reward is a finite number, or None to skip.")
    return Outcome(None if math.isnan(value) else float(value))


def _prompt(problem: Problem, form: Form) -> str | list[Message]:
    if isinstance(problem.prompt, str):
        return [{"role": "user", "content": problem.prompt}] if form == "messages" else problem.prompt
    return prompt_text(problem.prompt) if form == "text" else copy.deepcopy(problem.prompt)


def _completion(response: Response, form: Form) -> str | list[Message]:
    if form == "text" or (form is None and isinstance(response.problem.prompt, str)):
        return response.whole
    earlier = [copy.deepcopy(dict(message)) for message in response.earlier]
    return [*earlier, response.message]


def _column_names(problems: Sequence[Problem]) -> list[str]:
    names = [str(name) for problem in problems for name in problem.columns]
    if any(problem.answer is not None for problem in problems):
        names += ["answer", "solution"]
    return list(dict.fromkeys(names))


def _column(problem: Problem, name: str) -> Any:
    return problem.columns.get(name, problem.answer if name in ("answer", "solution") else None)


def _verl_arguments(problem: Problem, text: str) -> dict[str, Any]:
    columns = problem.columns
    model = columns.get("reward_model")
    holder = model if isinstance(model, Mapping) else columns
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": text,
        "ground_truth": holder.get("ground_truth", problem.answer),
        "extra_info": copy.copy(columns.get("extra_info") or {}),
    }
