import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from looping import write_rows

from rollwise import evaluate
from rollwise.cli import main
from rollwise.runs.folder import held_out_curve
from rollwise.storage.files import Journal
from rollwise.study.settings import Study

ROOT = Path(__file__).parents[2]
REWARD = "def reward(completions, **_): return [float(text[:1].isdigit()) for text in completions]"


@pytest.fixture
def compare(model_folder, tmp_path):
    """Runs the command on a small study with some of its keys replaced, and returns its status."""
    (tmp_path / "own.py").write_text(REWARD)
    rows = [{"prompt": f"{a}+{b}"} for a in range(6) for b in range(6)]
    base = {"model": model_folder(), "data": write_rows(tmp_path / "d.jsonl", rows), "max_tokens": 2, "prompts": 4}
    base |= {"reward": f"{tmp_path}/own.py:reward", "eval": {"holdout": 16, "samples": 8, "temperature": 1}}
    study = {
        "base": base | {"engine.device": "cpu"},
        "arms": {"grpo": None, "still-eframe": {"method": "eframe", "lr": 1e-9}, "unused": {}},
        "budget": {"tokens": 1200},
        "seeds": [0, 1],
        "learning_rates": [1e-8, 5e-3],
        "points": 3,
    }

    def run(*flags, **changes):
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(study | changes, sort_keys=False))
        return main(["compare", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out"), *flags])

    run.base = base
    return run


@pytest.mark.chart_layout
def test_a_study_searches_runs_sums_up_and_resumes(compare, tmp_path, capsys):
    out = tmp_path / "out"
    assert compare("--arms", "still-eframe") == 0
    said = capsys.readouterr().out
    assert "6 are still to do" in said and "\n(start) " in said and said.splitlines()[-1].startswith("Recommendation: ")
    summary = json.loads((out / "summary.json").read_text())
    grpo, still = summary["arms"].values()
    assert (summary["baseline"], summary["default"], grpo["lr"], grpo["seeds"]) == ("grpo", "grpo", 5e-3, [0, 1])
    assert grpo["token_saving"] == grpo["time_saving"] == [1, 1, 1] and still["token_saving"] is None
    assert still["difference"][0] == pytest.approx(still["accuracy"][0] - grpo["accuracy"][0])
    assert still["difference"][0] < -0.3 and still["tokens"]["generated and discarded"] > 0

    curve = held_out_curve(Journal(out / "runs/grpo/seed-0/metrics.jsonl").read())
    assert [point["tokens"] // 400 for point in curve] == [0, 1, 2, 3]
    assert grpo["accuracies"][0] == pytest.approx(
        np.interp(1200, *([p[k] for p in curve] for k in ("tokens", "accuracy")))
    )

    def prompts(run):
        return {row["prompt"] for row in Journal(out / run / "evaluations/step-000000.jsonl").read()}

    validation, test = prompts("search/grpo/lr-0.005-seed-1000"), prompts("runs/grpo/seed-0")
    assert len(validation) == len(test) == 8 and not validation & test

    def greedy(model):
        rows = [{"prompt": prompt} for prompt in test]
        return evaluate(model, rows, compare.base["reward"], max_tokens=2, engine={"device": "cpu"})["accuracy"]

    assert summary["start"] == pytest.approx(
        {"accuracy": curve[0]["accuracy"], "pass_at_k": curve[0]["pass@8"], "greedy": greedy(compare.base["model"])}
    )
    assert grpo["greedy"][0] == np.mean([greedy(out / f"runs/grpo/seed-{seed}/model") for seed in (0, 1)])
    assert grpo["greedy"][0] > summary["start"]["greedy"] == still["greedy"][0]

    shutil.rmtree(out / "runs/grpo/seed-1/model")  # as if killed at the last moment
    assert compare("--arms", "still-eframe") == 0 and "1 are still to do" in capsys.readouterr().out
    assert json.loads((out / "summary.json").read_text()) == summary
    (out / "report.html").unlink()
    assert main(["report", str(out)]) == 0 and "still-eframe" in (out / "report.html").read_text()

    assert compare("--arms", "grpo", "--seeds", "1") == 0 and "With one seed" in capsys.readouterr().out
    assert compare(budget={"tokens": 1300}) == 2
    assert "stop.tokens was 1200 and is now 1300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        (["--arms", "still-efram"], {}, "Did you mean 'still-eframe'"),
        (["--seeds", "1,1"], {}, "seeds has one twice"),
        (["--search"], {"learning_rates": []}, "--search needs learning_rates"),
        ([], {"learning_rates": [1e-3], "search_beyond": 1}, "two or more learning_rates"),
        ([], {"make_model": "own.py:reward"}, "either make_model or base.model"),
        ([], {"budget": {"tokens": 1, "minutes": 1}}, "exactly one of"),
        ([], {"arms": {"a": {"steps": 3}}}, "which the study sets"),
        ([], {"arms": {"a": {"eval": {"limit": 3}}}}, "all arms must share"),
        ([], {"arms": {"a": {"chat": {"template": "none"}}}}, "all arms must share"),
        ([], {"shares": {"unusd": 0.5}}, "Did you mean 'unused'"),
        ([], {"shares": {"grpo": 0.5}}, "the baseline has the whole budget"),
        ([], {"arms": {"../a": {}}}, "also its folder's"),
        ([], {"arms": {"a": {}, "b": {"sample": 3}}}, "Arm 'b': Unknown setting 'sample'"),
        ([], {"arms": {"a": {}, "b": {"max_tokens": 10**6}}}, "Arm 'b': max_tokens is 1000000"),
    ],
)
def test_a_bad_study_is_refused_before_anything_runs(compare, tmp_path, capsys, flags, changes, message):
    assert compare(*flags, **changes) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_failed_run_stops_the_study_with_its_cause(compare, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def reward(completions, **_): return 1 / 0")
    assert compare("--jobs", "1") == 2 and "ZeroDivisionError" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/search/*/*"))) == 1


def test_the_docs_example_is_a_valid_study(tmp_path):
    (tmp_path / "study.yaml").write_text((ROOT / "docs/studies.md").read_text("utf-8").split("```")[1][len("yaml") :])
    study = Study.open(tmp_path / "study.yaml")
    assert [study.config(arm, 0, None, searching=False).method for arm in study.arms] == ["grpo", "repo"]


def test_the_search_goes_beyond_an_end_and_can_overrule_an_arms_rate(compare, tmp_path):
    changes = {"arms": {"grpo": {"lr": 1e-9}}, "seeds": [0], "learning_rates": [1e-7, 3e-5], "search_beyond": 1}
    assert compare("--search", **changes) == 0
    arm = json.loads((tmp_path / "out/summary.json").read_text())["arms"]["grpo"]
    assert list(map(float, arm["search"])) == [1e-7, 3e-5, 9e-3] and arm["lr"] == 9e-3


def test_a_greedy_study_has_pass_at_8_too_and_an_arm_may_end_early(compare, tmp_path, capsys):
    arms = {"grpo": {"lr": 1e-9}, "short": {"lr": 1e-9}}
    changes = {"base": compare.base | {"eval": {"holdout": 16}}, "arms": arms, "seeds": [0]}
    assert compare(**changes, budget={"tokens": 200}, shares={"short": 0.25}) == 0
    said = capsys.readouterr().out
    assert "250 generated tokens in all" in said and "a share of the budget: short 25%" in said
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    start, arm = summary["start"], summary["arms"]["grpo"]
    assert [each["curves"]["tokens"]["cost"][-1] for each in summary["arms"].values()] == [200, 50]
    assert summary["k"] == 8 and arm["greedy"] == arm["accuracy"]
    assert arm["pass_at_k"][0] == start["pass_at_k"] > start["greedy"] == start["accuracy"]

    for path in (stored := list(tmp_path.rglob("decodings.json"))):
        path.unlink()
    assert compare(**changes, budget={"tokens": 200}, shares={"short": 0.25}, both_decodings=False) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["start"].keys() == {"accuracy", "greedy"} and "pass_at_k" not in summary["arms"]["grpo"]
    assert stored and not any(path.exists() for path in stored)


def test_an_arms_own_settings_do_not_reach_its_evaluation(compare, tmp_path):
    own = {"max_tokens": 1, "system": "abc", "sampling.stop": list("0123456789"), "rewards.truncated": "zero"}
    changes = {"arms": {"grpo": {"lr": 1e-9}, "other": {"lr": 1e-9, **own}}, "seeds": [0], "points": 1}
    assert compare(**changes, budget={"tokens": 30}) == 0
    runs = [tmp_path / f"out/runs/{arm}/seed-0" for arm in changes["arms"]]
    assert len({(run / "evaluations/step-000000.jsonl").read_text() for run in runs}) == 1
    assert len({json.loads((run / "decodings.json").read_text())["final"]["greedy"] for run in runs}) == 1
    assert max(len(row["response"]) for row in Journal(runs[1] / "samples.jsonl")) == 1
    later = [evaluate(run, compare.base["data"], limit=2)["protocol"] for run in runs]
    assert later[0] == later[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("studies/*/study.yaml")), ids=lambda path: path.parent.name)
def test_our_own_studies_are_valid(path):
    study = Study.open(path)
    study = study.model_copy(update={"base": {"model": "start"} | study.base})
    assert len({str(study.config(arm, 0, None, searching=False).plain()) for arm in study.arms}) == len(study.arms)


def test_a_study_makes_its_model_once(compare, model_folder, tmp_path, capsys):
    maker = f"import shutil\ndef copy(folder): shutil.copytree({model_folder()!r}, folder); print('copied')"
    (tmp_path / "maker.py").write_text(maker + "\ndef idle(folder): pass")
    base = {key: value for key, value in compare.base.items() if key != "model"}
    changes = {"base": base, "arms": {"grpo": {"lr": 1e-3}}, "seeds": [0], "budget": {"tokens": 100}}
    assert compare(**changes, make_model="maker.py:idle") == 2 and "must save a model" in capsys.readouterr().err
    assert compare("--dry-run", **changes, make_model="maker.py:copy") == 0 and not (tmp_path / "out/start").exists()
    assert [compare(**changes, make_model="maker.py:copy") for _ in range(2)] == [0, 0]
    assert capsys.readouterr().out.count("copied") == 1
    assert yaml.safe_load((tmp_path / "out/runs/grpo/seed-0/config.yaml").read_text())["model"].endswith("out/start")
    (tmp_path / "maker.py").write_text(maker.replace("copied", "made"))
    assert compare(**changes, make_model="maker.py:copy") == 2 and "make_model is other code" in capsys.readouterr().err


def test_a_recipe_is_compared_at_the_tokens_of_a_pilot_run(compare, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = {key: value for key, value in compare.base.items() if key != "eval"}
    Path("mine.yaml").write_text(yaml.safe_dump(recipe | {"method": "dapo", "seed": 7, "controls.enabled": True}))
    command = ["compare", "mine.yaml", "--seeds", "0", "--arms", "grpo,repo"]
    assert main(command[:4]) == 2 and "name the methods to compare" in capsys.readouterr().err
    assert main([*command, "--dry-run"]) == 0 and not Path("runs").exists()
    said = capsys.readouterr().out
    assert "pilot run of grpo generates in 8 steps" in said and "Estimated time" in said and "Estimated disk" in said

    assert main(command) == 0
    out = Path("runs/compare-mine")
    summary = json.loads((out / "summary.json").read_text())
    pilot = held_out_curve(Journal(out / "pilot/metrics.jsonl").read())[-1]
    assert summary["budget"] == {"unit": "tokens", "amount": pilot["tokens"]} and pilot["problems"] == 7
    assert [arm["tokens"]["trained, replayed"] > 0 for arm in summary["arms"].values()] == [False, True]
    assert not yaml.safe_load((out / "runs/grpo/seed-0/config.yaml").read_text())["resample"]["enabled"]
    assert main(command) == 0 and "0 are still to do" in capsys.readouterr().out

    # A finished run is its own pilot, and the defaults that it stores do not keep RePO from replaying.
    assert main(["compare", str(out / "pilot"), "--arms", "repo,eframe", "--dry-run"]) == 0
    said = capsys.readouterr().out
    assert f"6 runs compare 2 arms, with {pilot['tokens']:,.0f} generated tokens each" in said
    assert "repo brings its prompts back" in said
