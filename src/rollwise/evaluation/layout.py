"""Reading held-out data with the settings of a run's training data, as far as they fit."""

import logging
from collections.abc import Collection

from rollwise.data.load import Source, load_problems
from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.errors import RollwiseError

log = logging.getLogger(__name__)


class UnfitTemplateError(RollwiseError):
    """A template is part of the question, and is never given up."""


def load_alike(source: Source, layout: DataSettings, optional: Collection[str]) -> list[Problem]:
    """Of the `optional` settings, only one that does not fit is given up."""
    try:
        return load_problems(source, layout, default_split="test")
    except RollwiseError as error:
        named = [key for key in ("template", "prompt", "answer", "pictures") if f"--dataset.{key}" in str(error)]
        unfit = [key for key in (*named, "config") if getattr(layout, key)]
        if "template" in unfit:
            raise UnfitTemplateError(str(error)) from error
        if not unfit or unfit[0] not in optional:
            raise
        problems = load_alike(source, layout.model_copy(update={unfit[0]: None}), optional)
        log.warning("The data is laid out unlike the run's, and is read without dataset.%s. %s", unfit[0], error)
        return problems
