"""`rollwise data`: a data set as the model will see it."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import click

from rollwise.cli.command import Command
from rollwise.data.gym import default_reward
from rollwise.data.problem import Problem
from rollwise.data.settings import ChatSettings, DataSettings, VisionSettings
from rollwise.errors import RollwiseError, blamed
from rollwise.settings import Settings
from rollwise.settings.marks import Help
from rollwise.tables import table_lines

if TYPE_CHECKING:
    from rollwise.data.prompts import Prompter


class _Eval(Settings):
    data: str | None = None
    """An evaluation set, benchmark or suite to check for overlap."""


class _Engine(Settings):
    trust_remote_code: bool = False
    """Let the model's repository run its own tokenizer code."""


class Options(Settings):
    model: str | None = None
    """A model whose tokenizer and chat template show the exact text and its length in tokens."""
    system: str | None = None
    """A system prompt."""
    method: str | None = None
    """With sft, show which text is trained. All other methods read data alike."""
    reward: tuple[str, ...] = ()
    """The reward that must be able to read the golds. The default is math, or a benchmark's own."""
    benchmark_dir: Path | None = None
    """A folder with copies of the named benchmarks, in place of the Hub."""
    eval: Annotated[_Eval, Help.COMMON] = _Eval()
    engine: Annotated[_Engine, Help.COMMON] = _Engine()
    dataset: DataSettings = DataSettings()
    chat: ChatSettings = ChatSettings()
    vision: VisionSettings = VisionSettings()


@click.command("data", Command, settings=Options)
@click.argument("data", help="A file, a folder, a Hub id, a benchmark or generated:TASK.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each problem.")
def command(data: str, as_json: bool, given: dict[str, Any]) -> None:
    """Show a data set as the model will see it."""
    from rollwise.data import summary
    from rollwise.data.prompts import Prompter, as_shown
    from rollwise.data.sets import overlap

    options = Options.read(given)
    if not options.model and (options.system or options.chat != ChatSettings()):
        raise RollwiseError("--system and --chat.* act on a model's chat template. Add --model.")
    if options.method == "sft" and not options.model:
        raise RollwiseError("What sft trains depends on the model's chat template. Add --model.")
    problems, reward = _load(data, options.dataset, options, "train")
    prompter = None
    if options.model:
        from rollwise.models.sources import load_config
        from rollwise.rollout.assembly import load_reader

        model = options.model
        trust = options.engine.trust_remote_code
        tokenizer, image_processor = load_reader(model, load_config(model, trust), problems, options.vision, trust)
        prompter = Prompter(tokenizer, options.system, options.chat, image_processor=image_processor)
        problems = as_shown(problems, prompter, options.dataset)
    if prompter and options.method == "sft":
        _show_supervised(problems, prompter, options.dataset, as_json)
        return
    if as_json:
        for record in summary.records(problems, prompter):
            print(json.dumps(record, default=str))
        return

    print(summary.example(problems[0], prompter), end="\n\n")
    _print(summary.counts(problems))
    _print(summary.lengths(problems, prompter, options.dataset.max_prompt_tokens))
    if options.eval.data:
        evaluation = _evaluation(options.eval.data, options, is_same=options.eval.data == data)
        _print(
            {"overlap": f"{overlap(problems, evaluation):,} of the {len(evaluation):,} problems of {options.eval.data}"}
        )
    if answered := [problem for problem in problems if problem.answer is not None]:
        from rollwise.cli.golds import check_golds

        _print(check_golds(answered, options.reward or (reward,)))  # last, since it may take a while


def _show_supervised(problems: list[Problem], prompter: "Prompter", settings: DataSettings, as_json: bool) -> None:
    from rollwise.data import summary
    from rollwise.rollout.demonstrations import DemonstrationEncoder

    encoder = DemonstrationEncoder(prompter)
    rows = [encoder.encode(problem, settings) for problem in problems]
    if as_json:
        for record, row in zip(summary.records(problems, prompter), rows, strict=True):
            trained = [text for is_trained, text in row.texts(prompter.tokenizer) if is_trained]
            print(json.dumps(record | {"trained": trained}, default=str))
        return
    print(summary.trained_example(problems[0], rows[0].texts(prompter.tokenizer)), end="\n\n")
    _print(summary.supervised_counts([row.length for row in rows], [row.trained_tokens for row in rows]))


def _print(facts: dict[str, str]) -> None:
    print(*table_lines(facts.items(), label_width=18), sep="\n", flush=True)


def _evaluation(source: str, options: Options, *, is_same: bool) -> list[Problem]:
    """The --dataset flags describe DATA. Another source gets them only if it fails to load without them."""
    if not is_same:
        with contextlib.suppress(RollwiseError):
            return _load(source, DataSettings(), options, "test")[0]
    config = options.dataset.config if is_same else None
    settings = options.dataset.model_copy(update={"split": None, "config": config})
    with blamed("eval.data"):
        return _load(source, settings, options, "test")[0]


def _load(source: str, settings: DataSettings, options: Options, split: str) -> tuple[list[Problem], str]:
    """The problems, and their default reward."""
    from rollwise.data.benchmarks import load_benchmark, named_benchmarks
    from rollwise.data.load import load_problems

    if benchmarks := named_benchmarks(source):
        settings.warn_unread(source)
        problems = [problem for each in benchmarks for problem in load_benchmark(each, options.benchmark_dir)]
        return problems, benchmarks[0].reward
    return load_problems(source, settings, default_split=split), default_reward(source)
