"""Named benchmarks: where each is found, and how it is sampled and scored."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from rollwise.data.columns import fold
from rollwise.data.files import READERS, extension
from rollwise.data.generated import is_generated
from rollwise.data.geometry import DIAGRAM
from rollwise.data.gym import is_gym
from rollwise.data.load import load_problems
from rollwise.data.messages import content_text
from rollwise.data.problem import Problem
from rollwise.data.programming import PYTHON_INSTRUCTION
from rollwise.data.settings import DataSettings
from rollwise.errors import RollwiseError, import_extra

log = logging.getLogger(__name__)

_INSTRUCTIONS = {
    "math": "Please reason step by step, and put your final answer within \\boxed{}.",
    "choice": "Please reason step by step, and put the label of the right option within \\boxed{}.",
    "code": PYTHON_INSTRUCTION,
}
_LONGEST_ROW = 2**30  # LiveCodeBench's hold their tests


@dataclass(frozen=True, slots=True)
class Benchmark:
    """The defaults are RePO's protocol."""

    name: str
    hub_id: str
    size: int
    files: tuple[str, ...] = ()
    """Other names that a local copy goes by, less the extension."""
    config: str | None = None
    split: str = "test"
    reward: str = "math"
    samples: int = 1
    temperature: float = 0.2
    top_p: float = 0.95
    hub_file: str | None = None
    """The file to read, where the Hub's copy loads only through a script."""
    task_ids: range | None = None
    """Those of the split, where one file holds all splits."""

    @property
    def instruction(self) -> str:
        return _INSTRUCTIONS[self.reward]


BENCHMARKS = (
    Benchmark("gsm8k", "openai/gsm8k", 1319, config="main"),
    Benchmark("math500", "HuggingFaceH4/MATH-500", 500),
    Benchmark("minerva", "zwhe99/simplerl-minerva-math", 272, ("minerva_math",)),
    Benchmark("olympiadbench", "zwhe99/simplerl-OlympiadBench", 675),
    Benchmark("aime24", "HuggingFaceH4/aime_2024", 30, ("aime2024",), split="train", samples=32),
    Benchmark("aime25", "math-ai/aime25", 30, ("aime2025",), samples=32),
    Benchmark("amc23", "math-ai/amc23", 40, ("amc2023",), samples=32),
    Benchmark("arc-challenge", "allenai/ai2_arc", 1172, ("arc_challenge_test_verl",), "ARC-Challenge", reward="choice"),
    Benchmark("mmlu-pro", "TIGER-Lab/MMLU-Pro", 12032, reward="choice"),
    Benchmark("gpqa", "Idavidrein/gpqa", 198, ("gpqa_diamond",), "gpqa_diamond", "train", reward="choice"),
    Benchmark("geometry3k", "hiyouga/geometry3k", 601, ("geo3k", "geometry")),
    Benchmark("humaneval", "openai/openai_humaneval", 164, ("openai_humaneval",), reward="code", samples=10),
    Benchmark(
        "mbpp", "google-research-datasets/mbpp", 500, config="full", reward="code", samples=10, task_ids=range(11, 511)
    ),
    Benchmark(
        "livecodebench",
        "livecodebench/code_generation_lite",
        175,
        ("test6",),
        reward="code",
        samples=10,
        hub_file="test6.jsonl",
    ),
)
SUITES = {"repo-math": ("gsm8k", "math500", "minerva", "olympiadbench", "aime24", "aime25", "amc23")}


def find_benchmarks(name: str) -> list[Benchmark]:
    """The benchmarks that a name stands for: one, a suite's, or none."""
    for suite, members in SUITES.items():
        if fold(name) == fold(suite):
            return [benchmark for benchmark in BENCHMARKS if benchmark.name in members]
    return [benchmark for benchmark in BENCHMARKS if fold(name) in map(fold, (benchmark.name, *benchmark.files))]


def named_benchmarks(data: object) -> list[Benchmark]:
    """The benchmarks in a data setting that lists their names; none if it is something else."""
    if not isinstance(data, str) or is_generated(data) or is_gym(data):
        return []
    found = {name: find_benchmarks(name) for name in data.split(",")}
    if not any(found.values()):
        return []
    if os.access(data, os.F_OK):
        log.warning(
            "%s is read from ./%s as plain data. For the benchmark's own prompts and sampling, run elsewhere, "
            "and name this folder's parent as the benchmark-dir.",
            *(data, data),
        )
        return []
    if unknown := [name for name in found if not found[name]]:
        raise RollwiseError(f"'{unknown[0]}' is not the name of a benchmark or a suite.")
    return list(dict.fromkeys(benchmark for named in found.values() for benchmark in named))


def load_benchmark(benchmark: Benchmark, folder: Path | None) -> list[Problem]:
    """Its problems with the instruction added, from a copy somewhere under `folder`, or else from the Hub."""
    in_file = DataSettings(max_row_chars=_LONGEST_ROW)
    if folder is not None:
        problems = load_problems(_find_copy(benchmark, folder.expanduser()), in_file)
    elif benchmark.hub_file:
        problems = load_problems(_download(benchmark.hub_id, benchmark.hub_file), in_file)
    else:
        problems = load_problems(benchmark.hub_id, DataSettings(config=benchmark.config, split=benchmark.split))
    if benchmark.task_ids:
        ids = {str(number) for number in benchmark.task_ids}
        problems = [each for each in problems if "task_id" not in each.columns or str(each.columns["task_id"]) in ids]
    if len(problems) != benchmark.size:
        log.warning(
            "%s has %d problems here and %d as published, so scores will not compare with others'.",
            *(benchmark.name, len(problems), benchmark.size),
        )
    return [_instruct(problem, benchmark.instruction) for problem in problems]


def _download(hub_id: str, file: str) -> str:
    hub = import_extra("huggingface_hub", "hub")
    try:
        return str(hub.hf_hub_download(hub_id, file, repo_type="dataset"))
    except Exception as error:  # the libraries under it share no base class
        raise RollwiseError(f"Cannot download {file} of {hub_id}: {error}") from error


def _find_copy(benchmark: Benchmark, folder: Path) -> Path:
    if not folder.is_dir():
        raise RollwiseError(f"There is no folder {folder} to find benchmarks in.")
    files = sorted(Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names)
    stems = [(path, fold(path.name.partition(".")[0])) for path in files if extension(path) in READERS]
    names = [fold(name) for name in (benchmark.name, *benchmark.files)]
    # A file that says `test` is surely not the training set, so it comes first.
    tests = [
        path
        for path, stem in stems
        if stem in (f"{name}test" for name in names) or (stem == "test" and fold(path.parent.name) in names)
    ]
    folders = sorted({path.parents[1] for path in files if path.name == DIAGRAM})
    tests += [path for path in folders if path.name == "test" and fold(path.parent.name) in names]
    copies = tests or [path for path, stem in stems if stem in names]
    if not copies:
        raise RollwiseError(
            f"{folder} has no copy of {benchmark.name}. Save one as {benchmark.name}.jsonl or "
            f"{benchmark.name}/test.jsonl (any format), or give no folder to use {benchmark.hub_id}."
        )
    if len(copies) > 1:
        log.warning("%s has %d copies of %s; reading %s.", folder, len(copies), benchmark.name, copies[0])
    return copies[0]


def _instruct(problem: Problem, instruction: str) -> Problem:
    """A copy that comes with its own system prompt loses it, so that every copy gives the same prompts."""
    prompt = problem.prompt
    if not isinstance(prompt, str):
        prompt = "\n\n".join(content_text(message) for message in prompt if message["role"] == "user")
    if "entry_point" in problem.columns and "```" not in prompt:  # HumanEval's is code to go on with
        prompt = f"Complete this function:\n\n```python\n{prompt.strip()}\n```"
    if instruction not in prompt:
        prompt = f"{prompt.strip()}\n\n{instruction}"
    return replace(problem, prompt=prompt, preamble=())
