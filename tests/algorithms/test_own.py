"""A user's own algorithm, through the real loop."""

import json
import sys
from pathlib import Path

import looping
import numpy as np
import pytest
import ranks
import tiny
import torch
import yaml
from looping import ROWS, starts_in_hex, steps, timeless, train, watch_gradients, weights, write_rows

from rollwise import GRPO, RollwiseError
from rollwise.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLE = f"{ROOT}/examples/own_algorithm.py:Remembering"


class PerToken(GRPO):
    """An advantage for each token, which depends on its log-prob, and a loss of its own."""

    def advantages(self, tree, answers):
        surprises = [-np.concatenate([turn.logprobs for turn in answer.turns()]) for answer in answers]
        return [(answer.parts["starts_in_hex"] - 0.3) * own for answer, own in zip(answers, surprises, strict=True)]

    @staticmethod
    def loss(tokens, config):
        return -tokens.advantages * tokens.logprobs.exp()


def flags(model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl")
    reward = f"{sys.modules['looping'].__file__}:starts_in_hex"
    return f"--model {model} --data {data} --reward {reward} --prompts 6 --max-tokens 8 --lr 1e-3 --log.quiet".split()


def test_the_docs_show_the_example_as_it_is():
    source = (ROOT / "examples/own_algorithm.py").read_text("utf-8")
    assert source[source.index("import numpy") :] in (ROOT / "docs/algorithms.md").read_text("utf-8")


def test_the_example_takes_its_settings_and_resumes_with_its_state(model_folder, tmp_path):
    command = ["train", *flags(model_folder(), tmp_path), "--method", EXAMPLE, "--algorithm.memory", "0.75"]
    assert main([*command, "--steps", "6", "--out", f"{tmp_path}/whole"]) == 0
    assert main([*command, "--steps", "3", "--out", f"{tmp_path}/halves"]) == 0
    assert main(["train", f"{tmp_path}/halves/config.yaml", "--steps", "6", "--resume"]) == 0
    assert torch.equal(weights(tmp_path / "whole/model"), weights(tmp_path / "halves/model"))
    first = json.loads((tmp_path / "whole/metrics.jsonl").read_text().splitlines()[0])
    assert first["calls/verifier"] == 6 and first["baseline"] == pytest.approx(0.25 * first["reward"] / 2)
    assert main([*command, "--algorithm.memory=0.5", "--steps", "7", "--out", f"{tmp_path}/whole", "--resume"]) == 2


def test_advantages_for_each_token_and_an_own_loss_give_their_gradient(model_folder, tmp_path, monkeypatch, batches):
    seen = watch_gradients(monkeypatch)
    train(model_folder(), tmp_path, method=PerToken, steps=1, **{"engine.batch_tokens": 12})
    stock = tiny.stock_model(model_folder())
    for leaf in (leaf for tree in batches[0].trees for leaf in tree.leaves()):
        advantages = (leaf.reward - 0.3) * -torch.from_numpy(leaf.logprobs)
        (-(advantages * tiny.flat_logprobs(stock, leaf).exp()).mean() / 16).backward()
    assert tiny.relative_error(seen[0], tiny.gradient(stock)) < 1e-4


def test_ranks_take_an_own_loss_and_advantages_for_each_token(model_folder, tmp_path):
    command = ["train", *flags(model_folder(), tmp_path), "--method", f"{__file__}:PerToken", "--steps", "2", "--out"]
    ranks.run(2, [[*command, f"{tmp_path}/two"]], tmp_path)
    assert main([*command, f"{tmp_path}/one"]) == 0
    one, two = (weights(tmp_path / name / "model") - weights(model_folder()) for name in ("one", "two"))
    assert tiny.relative_error(two, one) < 1e-2


class KnowsItsLimit(GRPO):
    @staticmethod
    def loss(tokens, config):
        assert config.max_tokens == 20
        return GRPO.loss(tokens, config)


def test_an_own_loss_sees_the_fitted_length_limit_on_every_rank(tmp_path):
    model = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=40)
    given = ["--model", model, "--data", write_rows(tmp_path / "rows.jsonl"), "--out", f"{tmp_path}/run"]
    given += ["--reward", f"{looping.__file__}:starts_in_hex", "--method", f"{__file__}:KnowsItsLimit", "--steps", "1"]
    ranks.run(2, [["train", *given]], tmp_path)
    assert not torch.equal(weights(tmp_path / "run" / "model"), weights(model))


def test_a_study_compares_an_own_algorithm(model_folder, tmp_path):
    base = {"model": model_folder(), "data": write_rows(tmp_path / "rows.jsonl"), "eval.holdout": 4, "max_tokens": 3}
    arms = {"own": {"method": EXAMPLE, "algorithm": {"memory": 0.9}}}
    (tmp_path / "study.yaml").write_text(
        yaml.dump({"base": base, "arms": arms, "budget": {"tokens": 30}, "seeds": [0]})
    )
    assert main(["compare", f"{tmp_path}/study.yaml", "--out", f"{tmp_path}/study"]) == 0
    (config,) = tmp_path.glob("study/**/config.yaml")
    assert yaml.safe_load(config.read_text())["algorithm"] == {"memory": 0.9}


def test_stages_pass_their_groups_to_an_own_algorithm(model_folder, tmp_path, batches):
    class Halved(GRPO):
        def advantages(self, tree, answers):
            return [answer.reward - 0.5 for answer in answers]

    stages = {"replay.enabled": True, "explore.enabled": True}
    train(model_folder(), tmp_path, data=ROWS[:4], method=Halved, steps=2, **stages)
    assert all(group.replayed for group in batches[1].groups)
    found = [pair for batch in batches for group in batch.groups for pair in (group.fresh | group.replayed).items()]
    assert len({answer.origin for answer, _ in found}) == 3
    assert all(advantage == answer.reward - 0.5 for answer, advantage in found)


def test_revise_sees_the_whole_batch(model_folder, tmp_path):
    class Silent(GRPO):
        def revise(self, batch):
            assert len(batch.groups) == 4
            for group in batch.groups:
                group.fresh = dict.fromkeys(group.fresh, 0.0)

    (row,) = train(model_folder(), tmp_path, method=Silent, steps=1).metrics
    assert row["reward_std"] > 0 == row["updates/taken"]


def test_an_algorithm_draws_by_the_curriculums_history_also_after_a_resume(model_folder, tmp_path, batches):
    class WorstFirst(GRPO):
        def draw(self, position, count):
            return np.argsort(np.nan_to_num(self.curriculum.accuracy, nan=-1), kind="stable")[:count]

    whole = train(model_folder(), tmp_path / "whole", method=WorstFirst, steps=5)
    first_sweep = [tree for batch in batches[:3] for tree in batch.trees]
    assert [tree.problem for tree in first_sweep] == list(range(12))
    worst = sorted(first_sweep, key=lambda tree: sum(leaf.correct for leaf in tree.leaves()))[:4]
    assert [(tree.problem, tree.visit) for tree in batches[3].trees] == [(tree.problem, 2) for tree in worst]
    train(model_folder(), tmp_path / "halves", method=WorstFirst, steps=3)
    resumed = train(model_folder(), tmp_path / "halves", method=WorstFirst, steps=5, resume=True)
    assert timeless(steps(resumed)) == timeless(steps(whole))


def penalises_in_place(self, tree, answers):
    for answer in answers:
        answer.reward -= 0.1
    return [0.0] * len(answers)


async def forgets_to_score(self, tree, score):
    await self.writer.answers(tree, [tree.root], self.request)


def hides_a_hook(self, context):
    GRPO.__init__(self, context)
    self.keep = 0


class CountsEarly(GRPO):
    seen = 0

    def advantages(self, tree, answers):
        self.seen += 1
        return super().advantages(tree, answers)


class SavesEarly(CountsEarly):
    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def own(**hooks):
    return type("Own", (GRPO,), hooks)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": dict}, "derives from rollwise.GRPO"),
        ({"method": EXAMPLE, "algorithm.memry": 1}, "Remembering.*Did you mean 'memory'"),
        ({"method": EXAMPLE, "algorithm.memory": 1}, "memory cannot be 1"),
        ({"algorithm.memory": 0.5}, "GRPO declares"),
        ({"method": EXAMPLE, "graph.enabled": True, "graph.state": "none"}, "would replace `advantages`"),
        ({"method": own(advantages=lambda self, tree, answers: [1.0])}, "an entry for each of 4"),
        ({"method": own(advantages=lambda self, tree, answers: [np.nan] * 4)}, "must be finite"),
        ({"method": own(advantages=lambda self, tree, answers: [[1.0] * 99] * 4)}, r"shape \(99,\)"),
        ({"method": own(draw=lambda self, position, count: [-1] * count)}, "from 0 to 11"),
        ({"method": own(loss=staticmethod(lambda tokens, config: tokens.logprobs.sum()))}, "a value for each token"),
        ({"method": own(metrics=lambda self, batch: {"note": "fine"})}, "'note' is 'fine'"),
        ({"method": own(state_dict=lambda self: {"a": 1})}, "needs both"),
        ({"method": own(state_dict=lambda self: {"a": {}}, load_state_dict=print)}, "numbers or NumPy arrays"),
        ({"method": own(state_dict=lambda self: {"a": [1.0]}, load_state_dict=print)}, "numbers or NumPy arrays"),
        ({"method": own(metrics=lambda self, batch: {"step": 7})}, "'step', which is one of rollwise's own"),
        ({"method": own(loss=lambda self, tokens, config: 0)}, "must be a @staticmethod"),
        ({"method": own(Settings=type("Settings", (), {}))}, "must derive from rollwise.GRPO.Settings"),
        ({"method": own(revise=lambda self, batch: batch)}, "in place"),
        ({"method": own(keep=lambda self, advantages: list(advantages))}, "must leave a dict"),
        ({"method": own(keep=lambda self, advantages: dict.fromkeys(advantages, np.ones(50)))}, "one for each token"),
        ({"method": own(keep=lambda self, advantages: dict.fromkeys(advantages, np.nan))}, "a finite number"),
        ({"method": own(advantages=penalises_in_place)}, "changed an answer's `reward`"),
        ({"method": own(grow=forgets_to_score)}, "await score"),
        ({"method": own(__init__=hides_a_hook)}, "`self.keep`, which hides a hook"),
        ({"method": SavesEarly}, "changed 'seen' before `remember`"),
        ({"method": EXAMPLE, "samples": 1, "resample.enabled": True}, "samples is 1"),
        ({"method": own(revise=lambda self, batch: sys.exit())}, "called sys.exit"),
        ({"method": PerToken, "rehearse.enabled": True}, "one for each token"),
    ],
)
def test_a_faulty_algorithm_is_named(model_folder, tmp_path, settings, message):
    with pytest.raises(RollwiseError, match=message):
        train(model_folder(), tmp_path, starts_in_hex, steps=1, **settings)


@pytest.mark.parametrize(
    ("method", "warning"),
    [
        (own(remember=lambda self, batch: None), "has `remember` and no `state_dict`"),
        (CountsEarly, "changes `seen` and has no `state_dict`"),
        (own(advantage=lambda self, tree, answers: []), "Did you mean `advantages`"),
        (own(compute_loss=lambda self: None), "Did you mean `loss`"),
    ],
)
def test_a_likely_mistake_gets_a_warning(model_folder, tmp_path, caplog, method, warning):
    train(model_folder(), tmp_path, method=method, steps=1)
    assert warning in caplog.text


def test_a_subclass_keeps_its_parents_defaults_and_may_gain_a_setting(model_folder, tmp_path):
    parent = own(defaults={"optim.passes": 2}, state_dict=lambda self: {"a": np.arange(3)[::-1]}, load_state_dict=print)

    class Child(parent):
        defaults = {"credit.average": "token"}

    train(model_folder(), tmp_path, method=Child, steps=1)

    class Child(parent):
        defaults = {"credit.average": "token"}

        class Settings(GRPO.Settings):
            new: int = 1

    assert train(model_folder(), tmp_path, method=Child, steps=2, resume=True).metrics[-1]["updates/taken"] == 2


def test_an_own_store_replays_as_repo_does(model_folder, tmp_path):
    class LastVisit(GRPO):
        last = {}

        def recall(self, batch):
            for group in batch.groups:
                for answer, advantage in self.last.get(group.tree.problem, {}).items():
                    group.replayed[self.attach(group.tree, answer.tokens, answer.logprobs, answer.version)] = advantage

        def remember(self, batch):
            self.last = {group.tree.problem: group.fresh for group in batch.groups}

    ours = train(model_folder(), tmp_path / "ours", data=ROWS[:4], method=LastVisit, steps=3)
    repo = train(model_folder(), tmp_path / "repo", data=ROWS[:4], method="repo", steps=3)
    assert torch.equal(weights(ours.model), weights(repo.model))


def test_a_run_that_would_forget_does_not_resume(model_folder, tmp_path):
    class Forgets(GRPO):
        def remember(self, batch):
            self.seen = [*getattr(self, "seen", []), len(batch.trees)]

    train(model_folder(), tmp_path, method=Forgets, steps=1)
    with pytest.raises(RollwiseError, match="Forgets changes its attributes in `remember`"):
        train(model_folder(), tmp_path, method=Forgets, steps=2, resume=True)
    Forgets.state_dict = lambda self: {}
    Forgets.load_state_dict = lambda self, state: None
    assert steps(train(model_folder(), tmp_path, method=Forgets, steps=2, resume=True))[-1]["step"] == 2
