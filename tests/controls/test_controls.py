"""Telling learning from fitting a format."""

import html
import json
import shutil
import threading
from pathlib import Path

import looping
import pytest
import seeing
import standin
import tiny
import torch
from looping import train, write_rows

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.config.config import Config, read_recipe
from rollwise.runs.controls import decide
from rollwise.storage.files import Journal
from rollwise.study.decodings import measure_decodings, stored_decodings
from rollwise.study.runner import Run

ROWS = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(10) for b in range(8)]
CONTROLLED = {"eval.holdout": 24, "controls": {"enabled": True, "samples": 2, "examples": 2}}


def starts_with_seven(completions, **_):
    return [float(text.startswith("7")) for text in completions]


def responses(result, name):
    return Journal(result.folder / "evaluations" / f"control-{name}.jsonl").read()


def greedy(folder, text, count):
    """What the stock model writes after a text."""
    ids = torch.tensor([tiny.tokenizer().encode(text, add_special_tokens=False)])
    written = tiny.stock_model(folder).generate(ids, do_sample=False, max_new_tokens=count)
    return written[0, ids.shape[1] :].tolist()


def test_a_model_that_learned_is_said_to_have_in_the_terminal_and_the_report(model_folder, tmp_path, capsys):
    settings = CONTROLLED | {"steps": 20, "lr": 1e-2, "samples": 32, "max_tokens": 1, "log.quiet": False}
    result = train(model_folder(), tmp_path, starts_with_seven, ROWS, **settings)
    found = result.controls
    assert found == json.loads((tmp_path / "controls.json").read_text()) and found["verdict"] == "learned"
    curve = [row["eval/accuracy"] for row in result.metrics if "eval/accuracy" in row]
    assert [found["greedy"][name]["accuracy"] for name in ("before", "after")] == curve
    control = max(row["accuracy"] for name, row in found["greedy"].items() if name != "after")
    assert found["gain"]["difference"] == pytest.approx(curve[-1] - control)
    solved = {row["index"] for row in responses(result, "after-sampled") if row["correct"]}
    assert found["sampled"]["pass_at_k"]["after"] == len(solved) / 24
    for text in (capsys.readouterr().out, html.unescape((tmp_path / "report.html").read_text("utf-8"))):
        assert "The model learned." in text and "pass@2 from" in text
        assert f"control is {100 * found['gain']['difference']:+.1f} points (95%, paired" in text


def test_a_gain_that_room_to_finish_gives_too_is_format(model_folder, tmp_path):
    def long_or_seven(completions, **_):
        return [float(len(text) > 3 or text.startswith("7")) for text in completions]

    settings = CONTROLLED | {"steps": 20, "lr": 1e-2, "samples": 32, "max_tokens": 1}
    found = train(model_folder(), tmp_path, long_or_seven, ROWS, **settings).controls
    assert found["change"]["low"] > 0 and found["greedy"]["room"]["max_tokens"] == 8
    assert found["verdict"] == "format"
    assert "The gain is mostly format." in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("gain", "change", "sampled", "verdict"),
    [
        ((0.05, 0.1), (0.4, 0.5), None, "learned"),
        ((-0.05, 0.03), (0.4, 0.5), 0.2, "format"),
        ((-0.2, -0.1), (0.1, 0.2), None, "format"),
        ((-0.01, 0.15), (0.02, 0.18), None, "unclear"),
        ((-0.05, 0), (-0.05, 0), 0.1, "surer"),
        ((-0.05, 0), (-0.05, 0), -0.1, "nothing"),
        ((-0.05, 0), (-0.05, 0), None, "nothing"),
        ((-0.3, -0.2), (-0.3, -0.2), 0.1, "worse"),
    ],
)
def test_the_verdict_follows_from_the_intervals(gain, change, sampled, verdict):
    def interval(low, middle):
        return {"low": low, "difference": middle, "high": 2 * middle - low}

    surer = sampled and {"accuracy": {"low": sampled}}
    assert decide({"gain": interval(*gain), "change": interval(*change), "sampled": surer}) == verdict


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("form", ["chat", "raw", "templated"])
def test_the_control_is_the_untrained_model_after_right_answers_to_training_problems(
    model_folder, tmp_path, form, family
):
    seen = []

    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return looping.always(completions)

    rows = [row | {"prompt": f"<s><user>{row['prompt']}<bot>"} for row in ROWS] if form == "templated" else ROWS
    settings = {"steps": 1, "eval.holdout": 3, "max_tokens": 4, "sampling.stop": list(tiny.VOCABULARY[6:-1])}
    settings |= {"controls": {"enabled": True, "samples": 0, "examples": 2}}
    settings |= {"chat.template": "none"} if form == "raw" else {}
    result = train(model_folder(family), tmp_path, reward, rows, **settings)
    examples, answered = result.controls["examples"], responses(result, "examples")
    assert len(examples) == 2 and not {each["prompt"] for each in examples} & {row["prompt"] for row in answered}
    assert [prompt if isinstance(prompt, str) else prompt[0]["content"] for prompt in seen[-3:]] == [
        row["prompt"] for row in answered
    ]
    solved, asked = {
        "chat": ("<user>{prompt}<assistant>{response}", "<s>{}<user>{}<bot>"),
        "raw": ("{prompt}{response}\n\n", "{}{}"),
        "templated": ("{prompt}{response}</s>\n", "{}{}"),
    }[form]
    for row in answered:
        prompt = asked.format("".join(solved.format(**each) for each in examples), row["prompt"])
        assert row["token_ids"] == greedy(model_folder(family), prompt, len(row["token_ids"]))


def test_room_to_finish_continues_only_what_was_cut_off_and_stays_within_the_context(tmp_path):
    model = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=20)
    result = train(model, tmp_path / "run", looping.always, ROWS, steps=1, max_tokens=4, **CONTROLLED)
    assert result.controls["greedy"]["room"]["max_tokens"] == 20 - len("^u1+2=b")
    for short, long in zip(responses(result, "before"), responses(result, "room"), strict=True):
        assert long["token_ids"][:4] == short["token_ids"] and (len(long["token_ids"]) > 4) == short["truncated"]
    assert "examples" not in result.controls["greedy"] and "no control with examples" in result.controls["notes"][0]


def test_examples_bring_their_pictures(tmp_path):
    model = seeing.save_model("idefics3", tmp_path / "model")
    settings = {"steps": 1, "max_tokens": 3, "sampling.stop": list(tiny.VOCABULARY[6:]), "eval.holdout": 2}
    settings |= {"controls": {"enabled": True, "samples": 0, "examples": 2}}
    found = train(model, tmp_path / "run", looping.always, "generated:shapes,count=8", **settings).controls
    assert len(found["examples"]) == 2 and found["greedy"]["examples"]["accuracy"] == 1


def test_an_agent_has_no_examples_and_is_told_so(model_folder, tmp_path):
    agent = {"agent.environment": looping.nudge, "agent.stop": "a", "steps": 1}
    found = train(model_folder(), tmp_path, looping.always, ROWS, **CONTROLLED | agent).controls
    assert "examples" not in found["greedy"] and "agent" in found["notes"][0]


@pytest.mark.parametrize("rank", [0, 2])
def test_controls_and_decodings_sample_on_the_runs_server(rank, model_folder, tmp_path, monkeypatch):
    settings = {"steps": 1, "lr": 3e-2, "max_tokens": 2, "lora.rank": rank, "eval.holdout": 2, "prompts": 2}
    settings["controls"] = {"enabled": True, "samples": 0, "examples": 0, "max_tokens": 2}
    monkeypatch.setattr("rollwise.inference.vllm.server._PAUSE", 0.01)
    monkeypatch.delattr("rollwise.inference.scheduler.TreeSampler.step")
    with standin.StandIn(model_folder()) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            result = train(
                model_folder(), tmp_path, data=write_rows(tmp_path / "d.jsonl"), vllm={"urls": [server.url]}, **settings
            )
            run = Run(Config.build({}, read_recipe(tmp_path / "config.yaml")), tmp_path)
            measure_decodings([run], with_start=True)
        finally:
            server.shutdown()
    own = [Journal(tmp_path / f"evaluations/step-00000{step}.jsonl").read() for step in (0, 1)]
    assert own[0] != own[1] and [responses(result, name) for name in ("before", "after")] == own
    assert stored_decodings(run).keys() == {"start", "final"}
    assert not rank or "/collective_rpc" not in dict(server.seen)  # its own weights stay as they are
    monkeypatch.undo()
    assert rank or main(["controls", str(tmp_path), "--vllm.urls", "null"]) == 0


def test_they_run_afterwards_and_leave_the_report_when_the_run_goes_on(model_folder, tmp_path, capfd):
    model = shutil.copytree(model_folder(), tmp_path / "model")
    data, run = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    train(model, run, data=data, steps=1, **{"eval.holdout": 6, "lora.rank": 2})
    assert "Not known without controls" in (run / "report.html").read_text("utf-8")
    assert main(["controls", str(run), "--controls.samples", "3", "--controls.max-tokens", "11", "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert (found["step"], found["sampled"]["k"], found["greedy"]["room"]["max_tokens"]) == (1, 3, 11)
    assert "the best control" in (run / "report.html").read_text("utf-8")

    assert main(["train", str(run / "config.yaml"), "--resume", "--steps", "2"]) == 0
    assert "Not known without controls" in (run / "report.html").read_text("utf-8")

    tiny.save_model("llama", model, initializer_range=0.1)
    assert main(["controls", str(run)]) == 2 and "not the model that this run started from" in capfd.readouterr().err
    write_rows(Path(data), ROWS[1:])
    assert main(["controls", str(run)]) == 2 and "problems differ" in capfd.readouterr().err


def test_what_they_cannot_do_is_refused_with_a_way_that_works(model_folder, tmp_path, capsys):
    with pytest.raises(RollwiseError, match="too few problems"):
        train(model_folder(), tmp_path / "none", **{"controls.enabled": True})
    assert main(["controls", str(tmp_path)]) == 2 and "holds no run" in capsys.readouterr().err

    data, held = write_rows(tmp_path / "a.jsonl", ROWS[4:]), write_rows(tmp_path / "b.jsonl", ROWS[:4])
    train(model_folder(), tmp_path / "bare", data=data, steps=1)
    assert main(["controls", str(tmp_path / "bare")]) == 2
    advice = capsys.readouterr().err.partition("rollwise train")[2].replace("FILE", held).split()
    assert main(["train", *advice]) == 0 and (tmp_path / "bare" / "controls.json").exists()

    settings = {"data": ROWS, "steps": 1, "eval.holdout": 4}
    train(model_folder(), tmp_path / "rows", **settings)
    assert main(["controls", str(tmp_path / "rows")]) == 2 and "resume=True" in capsys.readouterr().err
    again = train(model_folder(), tmp_path / "rows", **settings, resume=True, controls={"enabled": True})
    assert again.controls["step"] == 1


@pytest.mark.parametrize("failing", [2, 9])
def test_problems_on_which_the_reward_failed_leave_every_row(model_folder, tmp_path, failing, capsys):
    victims = []

    def down_for_some(data_source, solution_str, ground_truth, extra_info):
        if len(victims) < failing:
            victims.append(ground_truth)
        if ground_truth in victims and len(solution_str) > 1:
            raise ConnectionError("the judge is away")
        return float(solution_str < "a")

    rows = [row | {"answer": row["prompt"]} for row in ROWS]
    settings = CONTROLLED | {"steps": 1, "max_tokens": 1, "rewards": {"retries": 0, "failure_share": 1}}
    if failing > 2:
        with pytest.raises(RollwiseError, match=r"on 9 of 24 answers.*rollwise controls"):
            train(model_folder(), tmp_path, down_for_some, rows, **settings)
        assert (tmp_path / "model").exists()
        return
    found = train(model_folder(), tmp_path, down_for_some, rows, **settings).controls
    assert found["problems"] == 22 and "2 more problems are left out" in " ".join(found["notes"])
    accuracies = {name: row["accuracy"] for name, row in found["greedy"].items()}
    assert found["gain"]["difference"] == pytest.approx(accuracies["after"] - accuracies[found["best"]])
