"""Telling a reward that stumbles from one that is broken."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollwise.rewards.base import FailureKind, Outcome, RewardError
from rollwise.rewards.settings import RewardSettings

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Health:
    name: str
    settings: RewardSettings
    builtin: bool
    _has_worked: bool = False
    _recent: list[bool] = field(default_factory=list)
    """Whether each of the latest batches failed."""
    _reported: set[tuple[FailureKind, bool]] = field(default_factory=set)

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        """Warn of each failed batch and of the first failure of each kind, and raise when they persist."""
        # When a built-in runs out of time, the response is at fault, and no response may stop a run.
        faults = [o for o in outcomes if o.failure == "error" or (o.failure and not self.builtin)]
        self._has_worked |= self.builtin or any(outcome.failure != "error" for outcome in outcomes)
        failed = len(faults) > self.settings.failure_share * len(outcomes)
        patience = self.settings.patience
        self._recent = [*self._recent, failed][-4 * patience :]
        in_a_row = sum(self._recent[-patience:]) == patience
        if failed and not self._has_worked:
            raise RewardError(f"The reward '{self.name}' failed on all of its first batch.\n{faults[0].detail}")
        if failed and (in_a_row or sum(self._recent) >= 2 * patience):
            which = f"{patience} batches in a row" if in_a_row else f"{2 * patience} of {len(self._recent)} batches"
            raise RewardError(
                f"The reward '{self.name}' failed {which} (--rewards.patience), "
                f"the last on {len(faults)} of {len(outcomes)} responses.\n{faults[-1].detail}"
            )
        if failed:
            logger.warning("The reward '%s' failed on %d of %d responses.", self.name, len(faults), len(outcomes))
        for outcome in outcomes:
            if outcome.failure and (kind := (outcome.failure, outcome.value is None)) not in self._reported:
                self._reported.add(kind)
                fate = "is left out" if outcome.value is None else "scores lowest"
                logger.warning(
                    "The reward '%s' gave no result, so the answer %s (--rewards.failed). rewards/%s/%ss counts.\n%s",
                    *(self.name, fate, self.name, outcome.failure, outcome.detail),
                )
