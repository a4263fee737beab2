import numpy as np
import pytest
import torch
from looping import ROWS, always, never, starts_in_hex, steps, train, weights

from rollwise.algorithms.eframe import CATEGORIES, EntropyController, Rehearsal, filtered
from rollwise.algorithms.rules import standard
from rollwise.algorithms.settings import EntropySettings
from rollwise.tree import Finish, Origin, Segment

OFF = {"explore.enabled": False, "filter.enabled": False, "rehearse.enabled": False}


def rare(completions, **_):
    return [float(text[:1] in ("1", "2", "3", "4")) for text in completions]


def advantages(leaves, rule):
    values = rule(np.array([leaf.reward for leaf in leaves], float), None).tolist() if leaves else []
    return dict(zip(leaves, values, strict=True))


def group(rewards, origin=Origin.EXPLORED, finish=Finish.STOP):
    leaves = [Segment(np.zeros(1, np.int32), reward=r, correct=r >= 1, origin=origin, finish=finish) for r in rewards]
    return advantages(leaves, standard)


@pytest.mark.parametrize(("right", "selected"), [(1, [1.789]), (2, [1.095] * 2), (3, [-1.095] * 2), (4, [-1.789])])
def test_the_codes_rule_on_the_test_vector(right, selected):
    credit = group([1.0] * right + [0.0] * (5 - right))
    assert list(filtered(credit, "code").values()) == pytest.approx(selected, abs=1e-3)
    assert [leaf.correct for leaf in filtered(credit, "paper")] == [True] * right


def test_a_format_bonus_is_not_high_quality_and_the_code_drops_truncated_winners():
    assert filtered(group([0.1, 0, 0, 0]), "paper") == {}
    truncated = group([1.0, 0, 0], Origin.FRESH, Finish.LENGTH)
    assert [len(filtered(truncated, rule)) for rule in ("paper", "code")] == [3, 2]


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_with_its_parts_off_it_is_exactly_grpo(model_folder, tmp_path, average):
    plain = train(model_folder(), tmp_path / "a", steps=3, credit={"average": average})
    eframe = train(model_folder(), tmp_path / "b", steps=3, method="eframe", credit={"average": average}, **OFF)
    assert torch.equal(weights(plain.model), weights(eframe.model))


def test_each_part_changes_the_result(model_folder, tmp_path):
    def run(name, **off):
        return train(model_folder(), tmp_path / name, rare, steps=5, method="eframe", **off)

    whole = weights(run("whole").model)
    for part in OFF:
        result = run(part, **{part: False})
        assert not torch.equal(whole, weights(result.model))
        assert (result.metrics[-1]["tokens/replayed"] > 0) == (part != "rehearse.enabled")


def test_only_hard_prompts_are_explored_and_only_finds_are_kept(model_folder, tmp_path, batches):
    def bonus(completions, **_):  # lifts the total above the threshold, and makes nothing correct
        return [1.0 + len(text) % 2 for text in completions]

    rows = steps(train(model_folder(), tmp_path, [rare, bonus], steps=4, method="eframe"))
    for row, batch in zip(rows, batches, strict=True):
        hard = [not any(leaf.correct for leaf in tree.leaves()) for tree in batch.trees]
        assert [len(tree.leaves(Origin.EXPLORED)) for tree in batch.trees] == [16 * is_hard for is_hard in hard]
        assert row["prompts/hard"] == sum(hard)
        assert sum(row[f"samples/{name}"] for name in CATEGORIES) == 16 + 16 * sum(hard)
        first = [leaf for tree in batch.trees for leaf in tree.leaves()]
        assert row["entropy"] == pytest.approx(sum(s.entropy for s in first) / sum(len(s.tokens) for s in first))
        for group in batch.groups:
            whole = advantages(group.tree.leaves(Origin.EXPLORED), standard)
            kept = {leaf: a for leaf, a in group.fresh.items() if leaf.origin is Origin.EXPLORED}
            assert kept == {leaf: a for leaf, a in whole.items() if a > 0 and leaf.correct}
            assert all(leaf.temperature == 1.2 for leaf in kept)
        assert row["sampling/sampling_logp_difference/mean"] < 1e-5  # hot samples are scored as drawn
    assert 0 < sum(row["prompts/hard"] for row in rows) < 16
    assert rows[-1]["rehearse/records"] == sum(row["samples/high_quality"] for row in rows) > 0
    assert rows[-1]["tokens/trained"] + rows[-1]["tokens/discarded"] == rows[-1]["tokens/generated"]


@pytest.mark.parametrize("limit", [None, 2])
def test_rehearsal_is_periodic_and_frozen(model_folder, tmp_path, batches, monkeypatch, limit):
    seen, rehearsal = [], Rehearsal.extra_updates
    monkeypatch.setattr(Rehearsal, "extra_updates", lambda self, step: seen.append(rehearsal(self, step)) or seen[-1])
    rows = steps(train(model_folder(), tmp_path, rare, steps=4, method="eframe", rehearse={"every": 2, "limit": limit}))
    assert [bool(updates) for updates in seen] == [False, True, False, True]

    def frozen(segment, advantage):
        return segment.sequence().tolist(), segment.logprobs.tolist(), segment.temperature, advantage

    stored = [
        frozen(s, a)
        for b in batches
        for group in b.groups
        for s, a in group.fresh.items()
        if s.origin is Origin.EXPLORED
    ]
    replayed = [frozen(term.segment, term.advantage) for terms in seen[3] for term in terms]
    assert len(replayed) == (limit or rows[-1]["rehearse/records"]) and all(each in stored for each in replayed)


@pytest.mark.parametrize("rule", ["paper", "code"])
@pytest.mark.parametrize(("reward", "hard"), [(never, 4), (always, 0)])
def test_all_hard_none_hard_and_nothing_kept_train_on(model_folder, tmp_path, reward, hard, rule):
    result = train(model_folder(), tmp_path, reward, steps=5, method="eframe", filter={"rule": rule})
    assert [(row["prompts/hard"], row["updates/taken"]) for row in result.metrics] == [(hard, 0)] * 5
    assert torch.equal(weights(result.model), weights(model_folder()))


def test_exploration_feeds_repos_buffer(model_folder, tmp_path, batches):
    def only_when_explored(completions, **_):
        return starts_in_hex(completions) if len(completions) > 16 else never(completions)

    explore = {"explore.enabled": True, "replay.strategy": "variance"}
    rows = steps(train(model_folder(), tmp_path, only_when_explored, ROWS[:4], steps=2, method="repo", **explore))
    found = [leaf for group in batches[1].groups for leaf, a in group.replayed.items() if a > 0]
    assert found and {leaf.temperature for leaf in found} == {1.2} and rows[1]["tokens/replayed"] > 0


def test_the_controller_settles_a_drifting_plant_and_recovers_from_its_bounds():
    controller, entropy = EntropyController(EntropySettings(target=1), 1.2), 2.0
    for _ in range(400):
        controller.observe(entropy)
        assert 0.5 <= controller.temperature <= 1.5 and 0 <= controller.volume <= 4
        entropy += 0.02 * controller.level - 0.01
        assert entropy > 0.85
    assert (entropy, controller.level) == pytest.approx((1, 0.5), abs=0.01)


def test_a_higher_target_gives_more_entropy_and_one_out_of_reach_is_reported(model_folder, tmp_path, caplog):
    def only_when_explored(completions, **_):  # or the task is soon solved, and nothing is left to explore
        return [float(len(completions) > 8 and text < "a") for text in completions]

    def late_entropy(target):
        settings = {"steps": 55, "samples": 2, "max_tokens": 1, "explore.samples": 32, "entropy.target": target}
        rows = steps(
            train(model_folder(), tmp_path / str(target), only_when_explored, method="eframe", lr=3e-3, **settings)
        )
        return np.mean([row["entropy"] for row in rows[-20:]])

    assert late_entropy(9) > late_entropy(0.01) + 0.5
    assert "without reaching entropy.target" in caplog.text
