import pytest

from rollwise.study.findings import findings

LEVEL = [0.0, -0.02, 0.02]
AHEAD = [0.05, 0.01, 0.09]
USUAL = {"seeds": [0, 1, 2], "verdict": "within noise", "difference": LEVEL, "greedy": [0.5, 0.45, 0.55]}
USUAL |= {
    "greedy_difference": LEVEL,
    "pass_at_k_difference": LEVEL,
    "token_saving": [1, 1, 1],
    "time_saving": [1, 1, 1],
}
BETTER = {"verdict": "better", "difference": AHEAD, "greedy_difference": AHEAD}
SOONER = {"token_saving": [4, 3, 5], "time_saving": [0.5, 0.4, 0.6]}


def words(arm, start=0.3):
    base = USUAL | {"verdict": "baseline", "difference": None, "greedy_difference": None}
    summary = {"baseline": "grpo", "default": "new" if arm.get("verdict") == "better" else "grpo", "k": 8}
    summary |= {"start": {"greedy": start}, "target": {"accuracy": 0.5, "share": 1}}
    return list(findings(summary | {"arms": {"grpo": base, "new": USUAL | arm, "other": USUAL}}))


@pytest.mark.parametrize(
    ("arm", "said"),
    [
        ({}, "keep grpo, since no arm ends above it beyond noise."),
        (BETTER | SOONER, "new takes 25% of the baseline's tokens and 200% of its time."),
        (BETTER | {"greedy_difference": LEVEL}, "its lead may be only a sharper policy."),
        (BETTER | {"pass_at_k_difference": [-0.04, -0.06, -0.02]}, "4.0 points of pass@8 against the baseline."),
        (SOONER, "consider new. To reach the target, new takes 25% of the baseline's tokens and 200% of its time."),
        (SOONER | {"verdict": "worse", "difference": [-0.05, -0.09, -0.01]}, "no arm ends above it beyond noise."),
        ({"difference": AHEAD}, "run other seeds with --arms new."),
    ],
)
def test_it_ends_with_a_recommendation(arm, said):
    last = words(arm)[-1]
    assert last.startswith("Recommendation: use new" if arm.get("verdict") == "better" else "Recommendation: keep grpo")
    assert last.endswith(said)


def test_an_arm_that_never_replayed_is_not_offered():
    said = words(SOONER | {"never_replayed": True})
    assert "new never replayed within the budget" in said[0] and "consider" not in said[-1]


def test_it_says_when_nothing_was_learned():
    assert "greedy accuracy of grpo is not clearly above the start's" in words({}, start=0.47)[-1]


@pytest.mark.parametrize(
    ("difference", "reason"), [(AHEAD, "by the correction for 2 arms"), ([0.05] * 3, "can agree exactly by luck")]
)
def test_an_interval_without_0_is_not_called_noise_without_the_reason(difference, reason):
    new, other = (
        next(line for line in words({"difference": difference}) if f"{n} (" in line) for n in ("new", "other")
    )
    assert reason in new and other.endswith("within noise: other (+0.0).")
