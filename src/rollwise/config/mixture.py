"""Settings of one part of a mixture. They have the names of the run's own, and take their place."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveFloat, field_validator

from rollwise.data.gym import NAME, is_gym
from rollwise.data.settings import DataSettings
from rollwise.errors import RollwiseError
from rollwise.rewards.settings import RewardSettings
from rollwise.settings import Data, Functions, Settings

_OF_THE_RUN = {"max_prompt_tokens", "overlong"}


class Part(Settings):
    data: Data
    weight: PositiveFloat = 1
    reward: Functions | None = None
    dataset: DataSettings = DataSettings()
    rewards: RewardSettings = RewardSettings()

    def given(self) -> dict[str, Any]:
        """Under dotted keys, its data, its weight, and whatever else it does not leave to the run."""
        keys = ["data", "weight", "reward"] if self.reward else ["data", "weight"]
        keys += [f"dataset.{name}" for name in self.dataset.model_fields_set]
        keys += [f"rewards.{name}" for name in self.rewards.model_fields_set]
        return {key: value for key, value in self.values().items() if key in keys}

    @field_validator("dataset")
    @classmethod
    def _only_layout(cls, dataset: DataSettings) -> DataSettings:
        if shared := dataset.model_fields_set & _OF_THE_RUN:
            raise ValueError(f"{min(shared)} is the same for all parts. Set it for the run.")
        return dataset


def _parts(given: Any) -> dict[str, Part]:
    """A part may be only its data. None takes away a part that a recipe has, or all of them."""
    if not isinstance(given, dict | None):
        raise ValueError("give each data set under a name, as in {sums: {data: sums.jsonl, weight: 2}}.")
    return {name: _part(name, part) for name, part in (given or {}).items() if part is not None}


def _part(name: str, given: Any) -> Part:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError(f"'{name}' goes into the names of metrics, so make it of letters, digits and _ . + -")
    try:
        return Part.checked(given if type(given) is dict else {"data": given})
    except RollwiseError as error:
        raise ValueError(f"in '{name}': {error}") from None


def with_gym_rewards(parts: dict[str, Part]) -> dict[str, Part]:
    """For a run that names no reward. A Reasoning Gym part that names none either gets that of its task."""
    unscored = [name for name, part in parts.items() if is_gym(part.data) and not part.reward]
    return parts | {name: parts[name].model_copy(update={"reward": [NAME]}) for name in unscored}


Mixture = Annotated[dict[str, Part], BeforeValidator(_parts)]
