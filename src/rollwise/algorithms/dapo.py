"""DAPO (arXiv 2503.14476): train only on groups with signal, and draw other prompts in place of the rest."""

from rollwise.algorithms.batch import ScoredGroup, has_signal
from rollwise.algorithms.grpo import GRPO
from rollwise.algorithms.stages import Stage


class DAPO(GRPO):
    defaults = {
        "resample.enabled": True,
        "credit.average": "token",  # every token counts alike
        "loss.clip_high": 0.28,
        "rewards.overlong": 0.2,  # a soft length limit
    }


class Resampling(Stage):
    def accepts(self, group: ScoredGroup) -> bool:
        # The length penalty alone does not make a group mixed.
        verdicts = {(answer.correct, *answer.parts.values()) for answer in group.fresh}
        return has_signal(group.fresh) and len(verdicts) > 1
