"""The method auto and its parts, through the real loop."""

import looping
import numpy as np
import pytest
import tiny
import torch

import rollwise
from rollwise.learner.learner import Learner
from rollwise.tree import Author

AGENT = {"agent.environment": looping.nudge, "agent.turns": 3, "agent.stop": "a", "max_tokens": 16}
MANY = [{"prompt": f"{a}+{b}"} for a in range(10) for b in range(10)]


@pytest.fixture(autouse=True)
def unwatched(monkeypatch):
    """The watch has its own tests."""
    monkeypatch.setattr("rollwise.training.aside.stand_ins", lambda *_: {})


@pytest.fixture
def updates(monkeypatch):
    """The terms of every optimiser step."""
    seen, accumulate = [], Learner.accumulate
    monkeypatch.setattr(Learner, "accumulate", lambda self, terms: seen.append(terms) or accumulate(self, terms))
    return seen


def graded(completions, **_):
    """Never enough to be correct."""
    return [len(set(text)) / 100 for text in completions]


def test_only_a_prompt_whose_first_answer_fails_gets_a_group(model_folder, tmp_path, updates):
    rows = looping.train(model_folder(), tmp_path, steps=3, samples=6, adaptive={"enabled": True}).metrics
    for row, terms in zip(rows, updates, strict=True):
        groups = [root.children for root in dict.fromkeys(term.segment.parent for term in terms)]
        assert [len(group) for group in groups] == [1 if group[0].correct else 3 for group in groups]
        assert len(groups) == 8 and row["accuracy"] == np.mean([group[0].correct for group in groups])
        assert row["frac_reward_zero_std"] == np.mean([len({a.reward for a in group}) == 1 for group in groups])
        for term in terms:
            rewards = np.array([answer.reward for answer in term.segment.parent.children])
            spread = rewards.std(ddof=1) + 1e-4 if len(rewards) > 1 else 1
            assert term.advantage == pytest.approx((term.segment.reward - rewards.mean()) / spread)
    assert 1 < np.mean([row["adaptive/answers"] for row in rows]) < 3


def test_partial_rewards_are_learned_as_by_grpo_and_never_imitated(model_folder, tmp_path):
    auto = looping.train(model_folder(), tmp_path / "auto", graded, method="auto", steps=3, prompts=2, samples=8)
    grpo = looping.train(model_folder(), tmp_path / "grpo", graded, steps=3, prompts=4, samples=4)
    start = looping.weights(model_folder())
    assert tiny.relative_error(looping.weights(auto.model) - start, looping.weights(grpo.model) - start) < 0.01
    assert auto.metrics[-1]["review/records"] == 0


def test_a_correct_answer_that_could_score_higher_still_gets_a_group(model_folder, tmp_path):
    rows = looping.train(model_folder(), tmp_path, [looping.always, graded], method="auto", steps=3, lr=1e-6).metrics
    assert rows[0]["adaptive/answers"] == 1 < rows[-1]["adaptive/answers"] and rows[-1]["accuracy"] == 1


def test_review_takes_the_plain_likelihood_of_right_answers(model_folder, tmp_path, monkeypatch):
    stock, accumulate, sizes = tiny.stock_model(model_folder()), Learner.accumulate, []

    def checked(self, terms):
        taken = accumulate(self, terms)
        if terms[0].imitated:
            sizes.append(len({tuple(term.segment.parent.tokens) for term in terms}))
            stock.load_state_dict(self.policy.model.state_dict())
            stock.zero_grad()
            for term in terms:
                text = tiny.tokenizer().decode(term.segment.tokens, skip_special_tokens=True)
                assert looping.starts_in_hex([text]) == [1]
                (-tiny.flat_logprobs(stock, term.segment).mean() / 3).backward()
            assert tiny.relative_error(tiny.gradient(self.policy.model), tiny.gradient(stock)) < 1e-4
        return taken

    monkeypatch.setattr(Learner, "accumulate", checked)
    rows = looping.train(
        model_folder(), tmp_path, steps=3, review={"enabled": True, "answers": 3, "updates": 2}
    ).metrics
    assert max(sizes) == 3 and max(row["updates/taken"] for row in rows) == 1 + 2


def test_hard_won_answers_are_reviewed_more(model_folder, tmp_path, updates):
    def reward(prompts, completions, **_):
        tries = looping.starts_in_hex(completions)
        return [1.0 if str(prompt).count("0") else tried for prompt, tried in zip(prompts, tries, strict=True)]

    settings = {"steps": 1, "prompts": 100, "lr": 1e-9, "review": {"enabled": True, "answers": 4, "updates": 25}}
    looping.train(model_folder(), tmp_path, reward, MANY, **settings)
    reviewed = [tiny.tokenizer().decode(term.segment.parent.tokens) for terms in updates[1:] for term in terms]
    assert len(reviewed) == 100 and sum("0" in prompt for prompt in reviewed) < 10  # evenly, it would be about 26


@pytest.mark.parametrize(
    ("reward", "settings"), [(looping.never, {}), (looping.always, {"sampling.top_p": 1e-6})], ids=["hopeless", "known"]
)
def test_with_nothing_to_learn_nothing_is_reviewed(model_folder, tmp_path, reward, settings):
    rows = looping.train(model_folder(), tmp_path, reward, method="auto", steps=4, **settings).metrics
    assert rows[-1]["tokens/trained"] == 0 < rows[-1]["tokens/generated"]


def test_an_agents_episode_is_reviewed_without_its_observations(model_folder, tmp_path, updates):
    looping.train(model_folder(), tmp_path, looping.always, method="auto", steps=2, **AGENT | {"max_tokens": 48})
    reviewed = [term.segment for terms in updates for term in terms if term.imitated]
    assert {segment.author for segment in reviewed} == {Author.POLICY}
    assert any(segment.parent.author is Author.ENVIRONMENT for segment in reviewed)


def test_it_resumes_bit_for_bit(model_folder, tmp_path):
    settings = {"reward": [looping.starts_in_hex, graded], "data": MANY[:24], "method": "auto", "review.rate": 3}
    whole = looping.train(model_folder(), tmp_path / "whole", **settings, steps=6)
    looping.train(model_folder(), tmp_path / "halves", **settings, steps=2)
    resumed = looping.train(model_folder(), tmp_path / "halves", **settings, steps=6, resume=True)
    assert torch.equal(looping.weights(whole.model), looping.weights(resumed.model))
    assert looping.timeless(whole.metrics) == looping.timeless(resumed.metrics)
    assert whole.metrics[-1]["tokens/replayed"] > whole.metrics[1]["tokens/replayed"] > 0
    first, second = (tmp_path / run / "checkpoints/step-000006/method.safetensors" for run in ("whole", "halves"))
    assert first.read_bytes() == second.read_bytes()


class Growing(rollwise.GRPO):
    async def grow(self, tree, score):
        await super().grow(tree, score)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "auto", "graph.enabled": True}, "adaptive groups do not combine"),
        ({"method": "eframe", "adaptive.enabled": True}, "adaptive groups do not combine"),
        ({"method": "auto", "replay": {"enabled": True, "advantages": "mixed"}}, "cannot be mixed"),
        ({"method": Growing, "adaptive.enabled": True}, "would replace `grow` of Growing"),
    ],
)
def test_what_adaptive_groups_would_undo_is_refused(model_folder, tmp_path, settings, message):
    with pytest.raises(rollwise.RollwiseError, match=message):
        looping.train(model_folder(), tmp_path, **settings)


@pytest.mark.usefixtures("no_report")
def test_other_stages_take_an_adaptive_group_for_a_group_and_not_for_exploration(model_folder, tmp_path, batches):
    stages = {"filter.enabled": True, "replay": {"enabled": True, "strategy": "full"}}
    rows = looping.train(model_folder(), tmp_path, data=MANY[:8], method="auto", samples=8, steps=2, **stages).metrics
    for batch in batches:
        for group in batch.groups:
            assert group.fresh == {answer: value for answer, value in group.original.items() if value}
    mixed = [group for group in batches[0].groups if group.fresh]
    assert mixed and all(len(group.fresh) == 4 and abs(sum(group.fresh.values())) < 1e-6 for group in mixed)
    assert any(sum(not answer.correct for answer in group.fresh) > 1 for group in mixed)
    assert rows[0]["samples/low_quality"] == rows[0]["samples/high_quality"] == 0
    sampled = {group.tree.problem: sorted(a.reward for a in group.original) for group in batches[0].groups}
    assert {group.tree.problem: sorted(a.reward for a in group.replayed) for group in batches[1].groups} == sampled
