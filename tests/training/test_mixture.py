"""Several data sets in one run."""

import json
import shutil
from collections import Counter
from fractions import Fraction

import datasets
import looping
import pytest
from looping import ROWS, SMALL, always, never, starts_in_hex, steps, timeless, train, weights, write_rows

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.config.config import Config, read_recipe
from rollwise.rollout.curriculum import Curriculum, Order
from rollwise.storage.files import Journal
from rollwise.training.job import prepare

WORDS = [{"word": word, "target": word[0]} for word in ("cat", "dog", "eel", "fox", "gnu", "hen")]
LAYOUT = {"template": "say {word}", "answer": "target"}


def mix(model, out, parts, **settings):
    return train(model, out, data=None, mixture=parts, **settings)


@pytest.mark.parametrize("weights", [(1, 1), (3, 1), (0.7, 0.2, 0.1), (1, 50, 2, 2, 0.3)])
def test_the_order_is_that_of_sorting_all_draws_by_when_they_are_due(weights):
    sizes = [7, 3, 5, 2, 4][: len(weights)]
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    curriculum = Curriculum(*(Order(size, 0, share=share) for size, share in zip(sizes, shares, strict=True)))
    due = sorted(((2 * k + 1) / share, part) for part, share in enumerate(shares) for k in range(400))
    owners = [part for part, size in enumerate(sizes) for _ in range(size)]
    drawn = [curriculum.at(position) for position in range(400)]
    assert [owners[index] for index, _ in drawn] == [part for _, part in due[:400]]
    seen = Counter()
    for index, visit in drawn:  # no problem comes again before all others of its part have
        seen[index] += 1
        assert visit == seen[index] <= 1 + min(seen[i] for i, part in enumerate(owners) if part == owners[index])


def test_revisits_come_after_the_steps_that_were_asked_for(model_folder):
    parts = {"a": {"data": "generated:words,count=100", "weight": 3}, "b": "generated:words,count=100,seed=1"}
    settings = {"mixture": parts, "prompts": 4, "max_tokens": 2, "order": {"revisit": 2, "visits": 2}}
    with prepare(Config.build({"model": model_folder(), "reward": lambda completions, **_: []} | settings)) as job:
        drawn = job.curriculum.upcoming(0, 32)
    assert drawn[:8] == drawn[8:16] and not set(drawn[:16]) & set(drawn[16:])


def test_each_part_has_its_share_layout_rewards_and_metrics(model_folder, tmp_path):
    def spelled(prompts, word, log_extra, log_metric, **_):
        assert prompts == [f"say {each}" for each in word]
        log_extra("word", word)
        log_metric("seen", 1)
        return [1.0] * len(prompts)

    parts = {
        "sums": {"data": ROWS, "weight": 3},
        "words": {"data": WORDS, "dataset": LAYOUT, "reward": [spelled, always], "rewards.weights": [2, 0.5]},
    }
    settings = {"reward": never, "rewards.weights": [7], "steps": 2, "eval.holdout": 2, "log.samples": 16}
    result = mix(model_folder(), tmp_path, parts, **settings)
    for row in steps(result):
        assert (row["mixture/sums/prompts"], row["mixture/words/prompts"]) == (3, 1)
        assert (row["mixture/sums/reward"], row["mixture/words/reward"], row["reward"]) == (0, 2.5, 2.5 / 4)
        assert (row["rewards/sums/never/mean"], row["rewards/words/spelled/mean"], row["words/seen"]) == (0, 1, 1)
    last = result.metrics[-1]
    assert (last["eval/sums/accuracy"], last["eval/words/accuracy"], last["eval/problems"]) == (0, 1, 4)
    assert (last["eval/words/reward"], last["eval/words/problems"]) == (2.5, 2)
    for sample in Journal(tmp_path / "samples.jsonl"):
        assert sample["word"] == (sample["prompt"][4:] if sample["part"] == "words" else None)
    assert "Held-out accuracy of each set" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "run.json").read_text())["given_in_python"] == ["mixture", "reward"]


@pytest.mark.usefixtures("no_report")
def test_a_recipe_resumes_exactly_after_its_files_have_moved(model_folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    write_rows(tmp_path / "here/sums.jsonl")
    write_rows(tmp_path / "here/words.jsonl", WORDS[:4])
    write_rows(tmp_path / "here/held.jsonl", WORDS[4:])
    (tmp_path / "here/recipe.yaml").write_text(f"""
        model: {model_folder()}
        reward: looping:starts_in_hex
        order: {{revisit: null}}  # its default would follow the length that a run begins with
        mixture:
          sums: sums.jsonl
          more-words:
            data: words.jsonl
            weight: 0.6
            dataset: {{template: 'say {{word}}', answer: target}}
        eval: {{data: {{more-words: held.jsonl}}}}
    """)
    command = ["train", "recipe.yaml", "--method", "repo", *(f"--{key}={value}" for key, value in SMALL.items())]
    assert main([*command, "--steps", "5", "--out", "unbroken"]) == 0
    assert main([*command, "--steps", "2", "--out", "broken"]) == 0
    monkeypatch.chdir(shutil.move(tmp_path / "here", tmp_path / "there"))
    resume = [*command, "--steps", "5", "--out", "broken", "--resume"]
    assert main([*resume, "--mixture", "more-words={weight: 2}"]) == 2
    assert "Cannot resume broken: mixture was" in capsys.readouterr().err
    assert main(resume) == 0
    assert main(["train", "broken/config.yaml", "--out", "again"]) == 0
    expected = [row for row in timeless(Journal(tmp_path / "there/unbroken/metrics.jsonl")) if "reward" in row]
    assert expected[-1]["tokens/replayed"] > 0
    for run in ("broken", "again"):
        assert weights(f"{run}/model").equal(weights("unbroken/model"))
        assert [
            row for row in timeless(Journal(tmp_path / f"there/{run}/metrics.jsonl")) if "reward" in row
        ] == expected


def test_a_mixture_of_one_part_trains_as_its_data_does(model_folder, tmp_path):
    settings = {"steps": 2, "order.shuffle": False}
    mixed = mix(model_folder(), tmp_path / "a", {"all": ROWS}, **settings)
    assert weights(mixed.model).equal(weights(train(model_folder(), tmp_path / "b", **settings).model))


def test_a_part_is_typed_as_a_recipe_is(tmp_path):
    (tmp_path / "r.yaml").write_text("model: m\nmixture:\n  a:\n    data: 1.10\n    dataset: {answer: no}\n")
    part = Config.build({}, read_recipe(tmp_path / "r.yaml")).of_part("a")
    assert (part.data, part.dataset.answer) == ("1.10", "no")


def test_held_out_sets_may_have_names_without_a_mixture(model_folder, tmp_path):
    def first_is_one(prompts, **_):
        return [float(prompt[0] == "1") for prompt in prompts]

    sets = {"ones": datasets.Dataset.from_list(ROWS[3:6]), "twos": write_rows(tmp_path / "twos.jsonl", ROWS[6:9])}
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS[:3]))
    last = train(model_folder(), tmp_path / "run", first_is_one, splits, eval={"data": sets}).metrics[-1]
    assert (last["eval/ones/accuracy"], last["eval/twos/accuracy"], last["eval/accuracy"]) == (1, 0, 0.5)


def test_the_controls_run_on_a_mixture(model_folder, tmp_path):
    parts = {"a": ROWS, "b": {"data": ROWS, "reward": starts_in_hex}}
    controls = {"enabled": True, "samples": 0, "max_tokens": 8}
    result = mix(model_folder(), tmp_path, parts, steps=1, eval={"data": {"b": ROWS[:3]}}, controls=controls)
    assert result.controls["problems"] == 3


def test_a_gym_part_has_its_tasks_reward_only_where_none_is_named(model_folder, tmp_path):
    pytest.importorskip("reasoning_gym")
    parts = {"gym_v1.5": "reasoning-gym:chain_sum,count=4", "sums": ROWS}
    unnamed = Config.build({"model": "-", "mixture": parts})
    assert [unnamed.of_part(name).reward for name in parts] == [["reasoning-gym"], ["math"]]
    named = train(model_folder(), tmp_path, looping.always, None, mixture=parts, steps=1)
    assert named.metrics[0]["rewards/gym_v1.5/always/mean"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixture": {"a": {"data": ROWS, "wieght": 2}}}, "in 'a': Unknown setting 'wieght'. Did you mean 'weight'"),
        ({"mixture": {"a": {"data": ROWS, "weight": 0}}}, "in 'a': weight cannot be 0"),
        ({"mixture": {"a": {"weight": 2}}}, "in 'a': The setting 'data' is required"),
        ({"mixture": [ROWS]}, "give each data set under a name"),
        ({"mixture": {"a/b": ROWS}}, "letters, digits and _"),
        ({"mixture": {"a": ROWS}, "data": ROWS}, "either data or mixture"),
        ({"mixture": {"a": {"data": ROWS, "dataset.overlong": "drop"}}}, "overlong is the same for all parts"),
        ({"mixture": {"a": ROWS}, "eval.data": ROWS}, r"eval.data: \{a: FILE\}"),
        ({"mixture": {"sums": ROWS}, "eval.data": {"sum": ROWS}}, "Did you mean 'sums'"),
        ({"mixture": {"a": ROWS, "b": WORDS}}, "^mixture.b: "),
        ({"mixture": {"a": ROWS, "b": {"data": [{"prompt": "x"}], "reward": "math"}}}, "mixture.b: .* needs a gold"),
        (
            {
                "mixture": {"a": ROWS, "b": [{"prompt": "x" * 30}]},
                "dataset": {"max_prompt_tokens": 9, "overlong": "drop"},
            },
            "mixture.b has no problem left",
        ),
    ],
)
def test_a_fault_names_its_part(settings, message, model_folder, tmp_path):
    with pytest.raises(RollwiseError, match=message):
        train(model_folder(), tmp_path / "run", **{"data": None} | settings)
    assert not (tmp_path / "run").exists()
