import itertools
from fractions import Fraction

import numpy as np
import pytest
import tiny
import torch
from looping import ROWS, steps, train, watch_gradients, weights

from rollwise import RollwiseError
from rollwise.algorithms import retrieval
from rollwise.algorithms.buffer import Buffer, Record
from rollwise.tree import Author, Origin, Segment

ONE_BATCH = ROWS[:4]


def record(problem, length=3, reward=1.0):
    tokens = np.arange(length, dtype=np.int32)
    leaf = Segment(tokens, Segment(tokens), Author.POLICY, logprobs=np.full(length, -0.5, np.float32), reward=reward)
    return Record.of(problem, {leaf: 0.25})


def test_each_strategy_picks_what_it_should():
    rewards, rng = np.array([0.0, 1, 0.5, 1, 0, 1]), np.random.default_rng(0)
    picks = {name: sorted(pick(rewards, 2, rng)) for name, pick in retrieval.STRATEGIES.items() if name != "random"}
    assert picks == {"full": [0, 1, 2, 3, 4, 5], "recency": [4, 5], "reward": [1, 3], "variance": [0, 1]}
    assert len({tuple(sorted(retrieval.random(rewards, 2, rng))) for _ in range(300)}) == 15


def test_variance_driven_retrieval_equals_exhaustive_search():
    rng = np.random.default_rng(0)
    for trial in range(400):
        size = rng.integers(1, 10)
        rewards = [rng.integers(2, size=size), rng.integers(-2, 3, size=size) / 10, rng.normal(size=size)][trial % 3]
        exact, count = [Fraction(float(reward)) for reward in rewards], int(rng.integers(1, size + 1))

        def merit(subset, exact=exact):
            mean = sum(exact[i] for i in subset) / len(subset)
            return sum((exact[i] - mean) ** 2 for i in subset), mean

        best = max(itertools.combinations(range(size), count), key=merit)  # the first of equals is the oldest
        assert tuple(retrieval.variance(rewards.astype(float), count, rng)) == best


def test_a_buffer_keeps_its_bounds_and_counts_what_was_never_used():
    buffer = Buffer(2, 5.5 * record(0).nbytes / 2**30, per_problem=True)
    records = [record(problem, reward=float(i)) for i, problem in enumerate([0, 1, 1, 1, 2, 3, 4])]
    records[1].used = True
    for each in records:
        buffer.add(each)
    assert [[r.reward for r in buffer.records(problem)] for problem in range(5)] == [
        [],
        [2, 3],
        [4],
        [5],
        [6],
    ]
    assert buffer.metrics() == {"records": 5, "bytes": 5 * record(0).nbytes, "evicted_unused": 1}

    copy = Buffer(2, 1, per_problem=True)
    copy.restore(buffer.state())
    assert copy.metrics() == buffer.metrics()
    assert all(np.array_equal(copy.state()[name], array) for name, array in buffer.state().items())


def test_a_deep_record_comes_back_as_the_tree_it_was():
    rng = np.random.default_rng(1)
    root = tiny.random_tree(rng, 4)
    credit = {segment: float(rng.normal()) for segment in root.walk() if segment.author is Author.POLICY}
    for segment in credit:
        segment.logprobs, segment.reward = rng.normal(size=len(segment.tokens)).astype(np.float32), 1.0
    grafted = Record.of(0, credit).graft(Segment(root.tokens))

    def content(advantages):
        return [(s.sequence().tolist(), s.answer(), s.logprobs.tolist(), a) for s, a in advantages.items()]

    assert content(grafted) == content(credit)
    assert {(s.author, s.origin) for s in grafted} == {(Author.POLICY, Origin.REPLAYED)}


@pytest.mark.parametrize("base", ["grpo", "dr-grpo"])
@pytest.mark.parametrize("off", [{"replay.enabled": False}, {"replay.enabled": True, "replay.start_epoch": 9}])
def test_without_replay_it_is_exactly_its_base_method(model_folder, tmp_path, base, off):
    plain = train(model_folder(), tmp_path / "a", data=ONE_BATCH, steps=3, method=base)
    on_top = {"credit.rule": "centred", "credit.average": "constant"} if base == "dr-grpo" else {}
    repo = train(model_folder(), tmp_path / "b", data=ONE_BATCH, steps=3, method="repo", **off, **on_top)
    assert torch.equal(weights(plain.model), weights(repo.model))


def test_replay_adds_its_own_off_policy_term_to_the_gradient(model_folder, tmp_path, monkeypatch, batches):
    seen, shape = watch_gradients(monkeypatch), {"data": ONE_BATCH, "samples": 8, "lr": 2e-3}
    after_one = train(model_folder(), tmp_path / "one", steps=1, **shape)
    train(model_folder(), tmp_path / "grpo", steps=2, **shape)
    first, second = steps(train(model_folder(), tmp_path / "repo", steps=2, method="repo", **shape))

    stock = tiny.stock_model(after_one.model)
    for group in batches[-2].groups:  # the first step's answers, under the weights after it
        rewards = torch.tensor([leaf.reward for leaf in group.fresh])
        for leaf, a in zip(group.fresh, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ratio = (tiny.flat_logprobs(stock, leaf) - torch.from_numpy(leaf.logprobs)).exp()
            (-torch.min(ratio * a, ratio.clamp(0.8, 1.2) * a).mean() / 32).backward()
    assert tiny.relative_error(seen[4] - seen[2], tiny.gradient(stock)) < 1e-4

    assert first["tokens/replayed"] == 0 < second["tokens/replayed"]
    assert second["replay/age"] == 1 and 0 < second["replay/clipped"] < 1 and second["replay/ratio"] != 1
    prompts = second["tokens/learner"] - second["tokens/trained"]
    assert prompts <= second["tokens/prefilled"]  # replayed answers share the prompt's forward pass


@pytest.mark.parametrize("strategy", retrieval.STRATEGIES)
@pytest.mark.parametrize("advantages", ["split", "mixed"])
def test_retrieval_comes_before_storing_and_normalises_as_asked(model_folder, tmp_path, batches, strategy, advantages):
    replay = {"strategy": strategy, "advantages": advantages}
    train(model_folder(), tmp_path, data=ONE_BATCH, steps=4, method="repo", replay=replay)
    sizes = [{len(group.replayed) for group in batch.groups} for batch in batches]
    assert sizes == [{0}, {4}, *[{8 if strategy == "full" else 4}] * 2]
    groups = [group for batch in batches for group in batch.groups]
    assert all(sum(group.fresh.values()) == pytest.approx(-sum(group.replayed.values())) for group in groups)
    assert any(abs(sum(group.replayed.values())) > 0.1 for group in groups) == (advantages == "mixed")


def test_uneven_buffers_and_duplicate_prompts_train_on(model_folder, tmp_path, batches):
    result = train(
        model_folder(),
        tmp_path,
        data=ROWS[:3] + ROWS[:2],
        prompts=7,
        steps=4,
        method="repo",
        replay={"strategy": "full"},
    )
    assert {len(group.replayed) for group in batches[1].groups} == {4, 8}
    assert len({tuple(tree.leaves()[0].answer()) for tree in batches[0].trees}) == 7
    assert weights(result.model).isfinite().all()


def test_a_run_says_what_share_will_replay_and_revisits_make_it_some(model_folder, tmp_path, caplog, capsys):
    shape = {"data": "generated:words", "steps": 6, "method": "repo", "log.quiet": False}
    assert train(model_folder(), tmp_path / "a", **shape, order={"revisit": None}).metrics[-1]["tokens/replayed"] == 0
    assert "0% of this run will replay" in caplog.text and "order.revisit" in caplog.text
    rows = train(model_folder(), tmp_path / "b", **shape, samples=8).metrics
    assert "67% of this run's prompts" in capsys.readouterr().out
    assert ["replay/age" in row for row in rows] == [False, False, True, True, True, True]


def test_effective_prompts_and_steps_are_counted_with_and_without_replay(model_folder, tmp_path):
    def dries_up(completions, trainer_state, **_):
        return [float(index == 0 and not trainer_state.global_step) for index in range(len(completions))]

    rows = train(model_folder(), tmp_path, dries_up, ONE_BATCH, steps=3, method="repo").metrics
    names = ("prompts_fresh", "prompts", "step_fresh", "step")
    found = [[row[f"effective/{name}"] for name in names] for row in rows]
    assert found == [[0.25, 0.25, 1, 1], [0, 0.25, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay.strategy": lambda rewards, count, rng: [0, 0]}, "different indices"),
        ({"replay.strategy": lambda rewards, count, rng: [99]}, "different indices"),
        ({"credit.rule": lambda rewards, lengths: rewards[1:]}, "one finite number for each reward"),
        ({"credit.rule": lambda rewards, lengths: rewards * np.nan}, "one finite number for each reward"),
    ],
)
def test_a_users_faulty_rule_is_named(model_folder, tmp_path, settings, message):
    with pytest.raises(RollwiseError, match=message):
        train(model_folder(), tmp_path, data=ONE_BATCH, steps=2, method="repo", **settings)


def test_the_example_rule_and_strategy_change_the_result(model_folder, tmp_path, request):
    example = request.config.rootpath / "examples" / "own_stages.py"
    choices = [
        {},
        {"credit.rule": f"{example}:brief_and_right"},
        {"replay.strategy": f"{example}:best_and_worst"},
    ]
    plain, *others = (
        weights(
            train(
                model_folder(),
                tmp_path / str(i),
                data=ONE_BATCH,
                steps=4,
                method="repo",
                max_tokens=40,
                **own,
            ).model
        )
        for i, own in enumerate(choices)
    )
    assert not any(torch.equal(plain, other) for other in others)
