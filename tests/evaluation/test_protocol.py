"""A run's models are evaluated as the run evaluated them, wherever they lie and whichever side they are on."""

import json
import shutil
from pathlib import Path

import looping
import pytest
import tiny
import transformers
from looping import ROWS, never, starts_in_hex, train, write_rows

from rollwise import RollwiseError, evaluate
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.evaluation.inherit import plan_evaluation
from rollwise.evaluation.origin import RECORD_FILE
from rollwise.storage.files import Journal

pytestmark = pytest.mark.usefixtures("no_report")

ASKED = {"chat.template": "none", "dataset.template": "{prompt}=", "sampling.stop": ["x"], "max_tokens": 3}
PLAIN = {"engine.kernels": "torch"}  # which starts soonest
SAMPLED = {"samples": 2, "temperature": 1}


def texts(path):
    return [(row["response"], row["correct"]) for row in Journal(Path(path))]


@pytest.mark.parametrize("rank", [0, 2])
def test_every_model_of_a_run_repeats_the_runs_own_evaluation(rank, model_folder, tmp_path, capsys):
    run, held = tmp_path / "run", write_rows(tmp_path / "held.jsonl", ROWS[:6])
    settings = ASKED | PLAIN | {"steps": 2, "checkpoint_every": 1, "lr": 3e-2}
    settings["eval"] = SAMPLED | {"data": held, "every": 1, "max_tokens": 5}
    train(model_folder(), run, data=ROWS[6:], lora={"rank": rank}, **settings)
    if rank:
        assert main(["export", str(run), "--out", str(tmp_path / "exported"), "--adapter"]) == 0
    else:
        shutil.copytree(run / "model", tmp_path / "copied")
    own = [texts(run / f"evaluations/step-00000{step}.jsonl") for step in range(3)]
    assert own[0] != own[1] != own[2]
    steps = {"run/model": 2, "exported": 2} if rank else {"run": 2, "copied": 2}
    steps["run/checkpoints/step-000001"] = 1
    for model, step in steps.items():
        assert (
            texts(evaluate(tmp_path / model, held, out=tmp_path / "responses", **SAMPLED, **PLAIN)["responses"])
            == own[step]
        ), model

    capsys.readouterr()
    assert main(["eval", "--model", str(run), "--data", held, "--max-tokens", "2"]) == 0
    said = capsys.readouterr().out
    assert f"as in the run {run}" in said and "starts_in_hex, max_tokens 2," in said and "chat.template 'none'" in said


@pytest.mark.parametrize("way", ["setting", "tokenizer"])
def test_equal_weights_do_not_differ_on_either_side(way, model_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder())
    tokenizer.chat_template = "{% for m in messages %}ab{{ m.content }}{% endfor %}="
    settings = {"chat.template": "none"} if way == "setting" else {"tokenizer": tokenizer}
    train(model_folder(), tmp_path / "run", never, steps=1, **settings)
    kept = tiny.TEMPLATE if way == "setting" else tokenizer.chat_template
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "exported")]) == 0
    for saved in ("run/model", "exported"):
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / saved).chat_template == kept
    for model, other in [(tmp_path / "run", model_folder()), (model_folder(), tmp_path / "run")]:
        found = evaluate(model, ROWS, starts_in_hex, against=other, out=tmp_path / "responses", **PLAIN)
        assert found["against"]["difference"] == 0 and found["protocol"]["max_tokens"] == 8
    assert len(list(tmp_path.glob("responses/*.jsonl"))) == 1  # the same weights on the same prompts


def test_what_cannot_be_inherited_is_asked_for(model_folder, tmp_path):
    rows = [{"question": "1+1", "hint": "add"}]
    train(
        model_folder(),
        tmp_path,
        lambda completions: [1] * len(completions),
        rows,
        steps=1,
        **{"dataset.template": "{hint}: {question}"},
    )
    with pytest.raises(RollwiseError, match=r"got its reward from Python .*--reward"):
        evaluate(tmp_path, rows)
    with pytest.raises(RollwiseError, match=r"(?s)names 'hint'.*their own --dataset\.template"):
        evaluate(tmp_path, ROWS, never)
    assert "dataset.template" not in evaluate(tmp_path, ROWS, never, dataset={"template": None})["protocol"]


@pytest.mark.parametrize("mixed", [False, True])
def test_problems_that_the_run_trained_on_are_counted(model_folder, tmp_path, mixed):
    parts = {"sums": str(looping.write_rows(tmp_path / "sums.jsonl", ROWS)), "words": "generated:words,count=8"}
    data = {"data": None, "mixture": parts} if mixed else {"data": parts["words"]}
    train(model_folder(), tmp_path, **data, steps=1, max_tokens=1, eval={"holdout": 2})
    assert evaluate(tmp_path, "generated:words,count=12")["trained_on"] == 6
    if mixed:
        copy = Path(parts["sums"]).rename(tmp_path / "copy.jsonl")
        assert evaluate(tmp_path, copy)["trained_on"] == len(ROWS) - 2


def test_an_agent_is_evaluated_in_its_environment(model_folder, tmp_path):
    agent = {"environment": looping.nudge, "stop": "a", "turns": 3}
    result = train(
        model_folder(), tmp_path / "run", data=ROWS[4:], steps=1, max_tokens=30, agent=agent, eval={"data": ROWS[:4]}
    )
    later = evaluate(result.folder, ROWS[:4], out=tmp_path / "responses")
    assert texts(later["responses"]) == texts(result.folder / "evaluations/step-000001.jsonl")
    assert any(row["earlier"] for row in Journal(Path(later["responses"])))


@pytest.fixture
def stored(tmp_path):
    """A run's folder with nothing but its record."""

    def write(name="run", file="run.json", **settings):
        config = Config.build({"model": "base"} | ({} if "mixture" in settings else {"data": "own"}) | settings)
        record = {"format": 2, "id": name, "config": config.plain(), "content": {"model": "0"}, "template": "{{ t }}"}
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(json.dumps(record | {"pinned": {}, "given_in_python": []}))
        return str(tmp_path / name)

    return write


TWO = {"reward": ["exact", "length"], "rewards.weights": [1, 2]}
SEARCH = {"search.corpus": "passages", "search.top_k": 5, "agent.turns": 2}
PARTS = {"mixture": {"a": {"data": "a", "reward": "exact"}, "b": {"data": "b", "reward": "f1"}}}
LAYOUT = {"dataset.answer": "gold", "dataset.encoding": "cp1252", "eval.data": "held", "eval.split": "dev"}


@pytest.mark.parametrize(
    ("run", "given", "expected"),
    [
        (TWO, {"reward": ["exact", "length"]}, {"rewards.weights": (1, 2)}),
        (TWO, {"reward": "f1"}, {"reward": ["f1"], "rewards.weights": ()}),
        (TWO, {"data": "humaneval"}, {"reward": None, "rewards.weights": (), "samples": None}),
        (TWO | {"eval.data": "gsm8k"}, {"data": "gsm8k"}, {"reward": ["exact", "length"]}),
        (TWO, {"data": "reasoning-gym:chain_sum"}, {"reward": None}),
        ({"method": "dapo"}, {}, {"rewards.overlong": 0}),
        ({"system": "a", "eval.holdout": 1, "eval.protocol": {"system": "b"}}, {}, {"system": "b"}),
        ({"chat.args": {"a": 1, "b": 1}}, {"chat.args": {"b": 2}}, {"chat.args": {"a": 1, "b": 2}}),
        ({"chat.args": {"a": 1}}, {"chat.template": "none"}, {"chat.args": {}}),
        ({"chat.template": "moved.jinja"}, {}, {"chat.template": "{{ t }}"}),
        ({"sampling.stop_tokens": ["a"]}, {}, {"sampling.stop_tokens": ["a"]}),
        (SEARCH, {"search.top_k": 0}, {"search.corpus": "passages", "search.top_k": 0}),
        (SEARCH, {"search.url": "http://127.0.0.1/retrieve"}, {"search.corpus": None, "search.top_k": 5}),
        (SEARCH, {"agent.tools": "python"}, {"search.top_k": 3, "agent.turns": 2}),
        (SEARCH, {"search.corpus": None}, {"search.top_k": 3, "agent.turns": 4}),
        ({"sandbox.unconfined": True, "sandbox.seconds": 9}, {}, {"sandbox.unconfined": False, "sandbox.seconds": 9}),
        ({"vllm.command": "vllm serve"}, {}, {"vllm.command": None}),
        (PARTS, {"data": "b"}, {"reward": ["f1"]}),
        (PARTS | {"eval.data": {"a": "held"}}, {"data": "held"}, {"reward": ["exact"]}),
        (PARTS, {"reward": "math"}, {"reward": ["math"]}),
        (LAYOUT, {"data": "held"}, {"dataset.answer": "gold", "dataset.encoding": "cp1252", "dataset.split": "dev"}),
        (LAYOUT, {}, {"dataset.answer": "gold", "dataset.encoding": None, "dataset.split": None}),
    ],
)
def test_flags_win_and_take_along_what_depends_on_them(stored, run, given, expected):
    values = plan_evaluation({"model": stored(**run), "data": "other"} | given).config.values()
    assert {key: values[key] for key in expected} == expected


def test_two_runs_share_a_protocol_or_are_refused(stored):
    first, longer, other = stored("a", max_tokens=4), stored("b", max_tokens=9), stored("c", system="brief")
    assert plan_evaluation({"model": first, "against": longer, "data": "d"}).config.max_tokens == 9
    with pytest.raises(RollwiseError, match="Choose it for both with --system"):
        plan_evaluation({"model": first, "against": other, "data": "d"})
    assert plan_evaluation({"model": first, "against": other, "data": "d", "system": "x"}).config.system == "x"
    continued = stored("d", model=first, system="later")
    assert plan_evaluation({"model": first, "against": continued, "data": "d"}).config.system == "later"


def test_a_mixture_a_key_and_a_models_own_code_need_a_flag(stored, tmp_path):
    with pytest.raises(RollwiseError, match=r"differ in reward \(\['exact'\]; \['f1'\]\)"):
        plan_evaluation({"model": stored("mixed", **PARTS), "data": "other"})
    with pytest.raises(RollwiseError, match=r"Give --search\.url again"):
        plan_evaluation({"model": stored("keyed", **{"search.url": "http://127.0.0.1/retrieve?key=abcd"}), "data": "d"})
    model = stored("fetched", RECORD_FILE, reward=f"{tmp_path}/fetched/own.py:reward")
    Path(model, "config.json").touch()
    with pytest.raises(RollwiseError, match="comes with its own reward"):
        plan_evaluation({"model": model, "data": "d"})


def test_a_run_of_the_release_is_inherited_from(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1-ee1cb20", tmp_path / "moved"))
    with pytest.raises(RollwiseError, match=r"(?s)There is no file .*own\.py.*settings are those of"):
        evaluate("overlap", "more.jsonl")
    found = evaluate("overlap", "more.jsonl", "own.py:reward", out="responses")
    assert texts(found["responses"]) == texts("overlap/evaluations/step-000003.jsonl")
