"""A study file: a base configuration, arms, seeds and one budget."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rollwise.config.config import Config, read_recipe
from rollwise.errors import RollwiseError, blamed, suggest
from rollwise.evaluation.settings import OWN_PROTOCOL
from rollwise.migrations import read_run
from rollwise.settings import Settings
from rollwise.settings.keys import dotted, nested

# An arm with its own problems, evaluation or stopping rule would not compare with the others.
_SHARED = {"data", "dataset.", "eval.", "reward", "rewards.threshold", "rewards.correct_by", "search.", "agent."}
_SHARED |= {
    "mixture.",
    "sandbox.",
    "chat.template",
    "chat.date",
    "sampling.stop_tokens",
    "vision.shrink_to",
    "vision.args",
}
_SET_BY_STUDY = {"out", "seed", "resume", "steps", "stop.", "eval.half", "eval.every", "eval.points"}
_FOR_ONE_RUN = {"callbacks", "hub."}  # a callback could end a run before its budget
_LEFT_OUT_OF_RECIPES = _SET_BY_STUDY | _FOR_ONE_RUN | {"controls.", "checkpoint_every"}
_HELD_OUT = {"eval.holdout": 0.2, "eval.limit": 200}


class BudgetSettings(Settings):
    tokens: PositiveInt | None = None
    """Generated tokens: explored, discarded and summary ones too."""
    compute: PositiveInt | None = None
    """Tokens through the model, where a backward pass counts as two more."""
    minutes: PositiveFloat | None = None
    """Training time, without evaluation and saving."""
    steps: PositiveInt | None = None
    """As many tokens as the baseline generates in this many steps, which a pilot run measures."""
    epochs: PositiveFloat | None = None
    """The same for this many epochs."""

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of tokens, compute, minutes, steps and epochs.")
        return self

    @classmethod
    def of_run(cls, config: Config) -> Self:
        return cls(steps=config.steps, **config.stop.model_dump())

    @property
    def needs_pilot(self) -> bool:
        return bool(self.steps or self.epochs)

    @property
    def settings(self) -> dict[str, Any]:
        """The same, as a run's stopping rule."""
        return {"steps": self.steps, "stop": self.model_dump(exclude={"steps"})}

    @property
    def limit(self) -> tuple[str, float]:
        """Its column in a run's curve, and the amount."""
        ((unit, amount),) = self.model_dump(exclude_none=True).items()
        return ("seconds", 60 * amount) if unit == "minutes" else (unit, amount)


class Study(Settings):
    base: dict[str, Any]
    """The settings that all arms share, as in a recipe."""
    arms: dict[str, dict[str, Any]] = Field(min_length=1)
    """Each arm's own settings. The first arm is the baseline."""
    budget: BudgetSettings
    shares: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field({})
    """Arms that get only a share of the budget, to show that they need no more."""
    make_model: str | None = Field(None, pattern=r"\.py:\w+$")
    """FILE.py:FUNCTION, relative to the study file. It saves the starting model in the folder that it is given."""
    seeds: list[NonNegativeInt] = Field([0, 1, 2, 3, 4], min_length=1)
    """Every arm runs once with each."""
    learning_rates: list[PositiveFloat] = Field([])
    """Tried for every arm that has no `lr` of its own."""
    search_beyond: NonNegativeInt = 0
    """How often the search goes one rate further while the best is at an end."""
    search_seeds: list[NonNegativeInt] = Field([1000], min_length=1)
    """The seeds of that search."""
    target: float = Field(0.8, gt=0, le=1)
    """The target accuracy is this share of the way from the baseline's first to its last."""
    points: PositiveInt = 10
    """Evaluations along each run, after the one at the start."""
    halves: bool = True
    """Report on one half of the held-out problems, and keep the other for tuning. With false, report on all."""
    both_decodings: bool = True
    """Measure on the final models whichever of greedy accuracy and pass@k the runs' evaluations lack."""

    @classmethod
    def open(
        cls, path: str, seeds: list[str] | None = None, arms: list[str] | None = None, *, search: bool = False
    ) -> Self:
        """Read a study. `seeds` replaces its seeds, `arms` keeps those and the baseline, `search` drops arms' `lr`.

        A recipe or a run is the base of a study whose `arms` are methods.
        """
        given: dict[str, Any] = read_recipe(run / "config.yaml" if (run := run_at(path)) else path)
        if not given.keys() & {"base", "arms", "budget"}:
            given = study_of_recipe(path, given, arms)
            arms = None
        given |= {"seeds": seeds} if seeds else {}
        if isinstance(given.get("arms"), dict):
            given["arms"] = {str(name): settings or {} for name, settings in given["arms"].items()}
        study = cls.checked(given)
        if unknown := [name for name in arms or () if name not in study.arms]:
            raise RollwiseError(f"{path} has no arm '{unknown[0]}'.{suggest(unknown[0], study.arms)}")
        chosen = {name: own for name, own in study.arms.items() if not arms or name in (study.baseline, *arms)}
        if search and not study.learning_rates:
            raise RollwiseError(f"--search needs learning_rates, and {path} has none.")
        if search:
            chosen = {name: {k: v for k, v in own.items() if k != "lr"} for name, own in chosen.items()}
        maker = study.make_model and str(Path(path).parent / study.make_model)
        return study.model_copy(update={"arms": chosen, "make_model": maker})

    @property
    def baseline(self) -> str:
        return next(iter(self.arms))

    def is_searched(self, arm: str) -> bool:
        return bool(self.learning_rates) and "lr" not in self.arms[arm]

    def budget_of(self, arm: str) -> BudgetSettings:
        share = self.shares.get(arm, 1)
        amounts = self.budget.model_dump(exclude_none=True).items()
        return BudgetSettings(
            **{k: v * share if isinstance(v, float) else max(round(v * share), 1) for k, v in amounts}
        )

    def config(self, arm: str, seed: int, lr: float | None, *, searching: bool) -> Config:
        """One run. A search sees only the validation half of the held-out problems, and only at its end."""
        reported = {"half": "test" if self.halves else None, "points": self.points}
        run = {"seed": seed, "eval": {"half": "validation"} if searching else reported} | self.budget_of(arm).settings
        run |= {"lr": lr} if lr else {}
        base = nested(Config, {"eval.holdout": None}, self.base)  # its default would differ from arm to arm
        with blamed(f"Arm '{arm}'"):
            config = Config.build(nested(Config, self.arms[arm], run), base)
            if not (shared := self._shared_evaluation(config)):
                return config
            return Config.build(nested(Config, self.arms[arm], run, shared), base)

    def _shared_evaluation(self, arm: Config) -> dict[str, Any]:
        """The settings that have this arm evaluated as the base is, where it trains in another way."""
        base = dotted(Config, self.base)
        relevant = {key: base[key] for key in ("method", "max_tokens", *OWN_PROTOCOL) if key in base}
        common = Config.build({"model": arm.model, "data": "none"} | relevant).plain()
        own = arm.plain()
        differing = {key: common[key] for key in OWN_PROTOCOL if own[key] != common[key]}
        shared: dict[str, Any] = {"eval.protocol": differing | arm.eval.protocol} if differing else {}
        if arm.max_tokens != common["max_tokens"]:
            shared["eval.max_tokens"] = arm.eval.max_tokens or common["max_tokens"]
        return shared

    @model_validator(mode="after")
    def _check_comparable(self) -> Self:
        for name, settings in [("base", self.base), *self.arms.items()]:
            if not re.fullmatch(r"\w[\w.+-]*", name):
                raise ValueError(f"An arm's name is also its folder's, which '{name}' cannot be.")
            if settings.get("method") == "sft":
                raise ValueError(f"{name} uses sft, which samples nothing. Run it first, and give its model here.")
            for key in dotted(Config, settings):
                names = _names(key)
                if names & _SET_BY_STUDY:
                    raise ValueError(f"{name} sets '{key}', which the study sets for each run. Remove it.")
                if names & _FOR_ONE_RUN:
                    raise ValueError(f"{name} sets '{key}', which is for a single run. Remove it.")
                if settings is not self.base and names & _SHARED:
                    raise ValueError(f"{name} sets '{key}', which all arms must share. Move it to base.")
        if strays := [name for name in self.shares if name not in self.arms]:
            raise ValueError(f"shares names '{strays[0]}', which is no arm.{suggest(strays[0], self.arms)}")
        if self.baseline in self.shares:
            raise ValueError(f"shares names '{self.baseline}', and the baseline has the whole budget.")
        if self.make_model and "model" in self.base:
            raise ValueError("give either make_model or base.model, not both.")
        if self.search_beyond and len(set(self.learning_rates)) < 2:
            raise ValueError("search_beyond needs two or more learning_rates, whose ratio it goes on by.")
        if self.learning_rates and not self.halves:
            raise ValueError("learning_rates are searched on one half of the held-out problems. Remove `halves`.")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds has one twice, which would count one run as two.")
        return self


def run_at(path: str) -> Path | None:
    """The run's folder, if this names one or its `config.yaml`."""
    folder = Path(path).parent if Path(path).name == "config.yaml" else Path(path)
    return folder if (folder / "run.json").exists() else None


def study_of_recipe(path: str, recipe: dict[str, Any], methods: list[str] | None) -> dict[str, Any]:
    """As a study's file would have it: the methods on three seeds, for as long as the recipe trains."""
    if not methods:
        raise RollwiseError(f"{path} is no study, so name the methods to compare, as in --arms grpo,eframe,repo.")
    settings = dotted(Config, recipe)
    if run := run_at(path):
        settings = _chosen_in_run(run, settings)
    base = {key: value for key, value in settings.items() if not _names(key) & _LEFT_OUT_OF_RECIPES}
    if base.get("eval.data") is None and not base.get("eval.holdout"):
        base |= _HELD_OUT
    limits = {name: settings.get(f"stop.{name}") for name in ("tokens", "compute", "minutes", "epochs")}
    limits = {"steps": settings.get("steps")} | limits
    return {
        "base": {"checkpoint.keep": 1} | base,
        "arms": {method.rpartition(":")[2]: {"method": method} for method in methods},
        "budget": next(({name: amount} for name, amount in limits.items() if amount), {"epochs": 1}),
        "seeds": [0, 1, 2],
        "points": 5,
        "halves": bool(settings.get("eval.half")),
    }


def _chosen_in_run(run: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """A run stores every setting. Those at their defaults would go over what another method needs."""
    if from_python := [key for key in read_run(run / "run.json")["given_in_python"] if key != "callbacks"]:
        raise RollwiseError(f"{run} got its {from_python[0]} from Python. Put that in a file, and compare a recipe.")
    usual = Config.usual(stored["method"], stored["lr"])
    return {key: value for key, value in stored.items() if key == "reward" or value != usual.get(key)}


def _names(key: str) -> set[str]:
    """The setting's own, and its group's."""
    return {key, key.partition(".")[0] + "."}
