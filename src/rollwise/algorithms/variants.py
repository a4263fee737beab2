"""The variants of GRPO that differ from it only in their settings."""

from rollwise.algorithms.grpo import GRPO


class DrGRPO(GRPO):
    """Divide neither by the group's spread nor by the answer's length (arXiv 2503.20783)."""

    defaults = {"credit.rule": "centred", "credit.average": "constant"}


class RLOO(GRPO):
    """REINFORCE with a whole answer as the action, against the mean reward of the others (arXiv 2402.14740)."""

    defaults = {
        "credit.rule": "leave-one-out",
        "credit.average": "sum",  # an answer's log-prob is the sum of its tokens'
        "loss.ratio": "product",  # and so its ratio is the product of theirs
    }


class GSPO(GRPO):
    """One importance ratio for a whole answer, so that the clip takes all of it or none (arXiv 2507.18071)."""

    defaults = {
        "loss.ratio": "sequence",  # the geometric mean of the tokens' ratios
        "loss.clip_low": 3e-4,  # such a mean stays far closer to 1 than a token's ratio
        "loss.clip_high": 4e-4,
    }


class MaxRL(GRPO):
    """Divide by a group's mean reward, which raises the logarithm of each problem's pass rate (arXiv 2602.02710)."""

    defaults = {"credit.rule": "relative", "credit.average": "token"}
