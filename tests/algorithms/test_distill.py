"""On-policy distillation through the real loop, against the stock models on plain sequences."""

import json
import shutil

import looping
import numpy as np
import pytest
import seeing
import tiny
import torch
import transformers

from rollwise import RollwiseError, Trainer
from rollwise.cli import main
from rollwise.config.config import Config
from rollwise.ledger import compute
from rollwise.models.memory import Machine
from rollwise.training.cost import Cost, Speed
from rollwise.training.estimate import estimate_memory
from rollwise.training.job import prepare
from rollwise.tree import Finish

PROMPTS = [{"prompt": row["prompt"]} for row in looping.ROWS]
SMALL = looping.SMALL | {"engine.kernels": "torch", "steps": 1}
AGENT = {"agent.environment": looping.nudge, "agent.stop": "a", "max_tokens": 30}
GRAPH = {"method": "tree", "graph.schedule": [6, 2], "graph.edge_tokens": 2}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family, with twice the layers, and with padding rows."""
    return tiny.save_model("qwen3", tmp_path_factory.mktemp("teacher"), num_hidden_layers=4, vocab_size=64)


def distil(model, teacher, out, data=PROMPTS, **settings):
    return Trainer(model, data, out=out, **SMALL | {"method": "distill", "distill.teacher": teacher} | settings).train()


def job_of(model, teacher, **settings):
    given = {"model": model, "data": PROMPTS, "method": "distill", "distill.teacher": teacher}
    with prepare(Config.build(SMALL | given | settings)) as job:
        return job


def log_ratio(student, teacher, segment):
    """The teacher's log-probs less the student's."""
    return (tiny.flat_logprobs(teacher, segment) - tiny.flat_logprobs(student, segment)).detach()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("with_reward", [False, True])
def test_many_samples_give_the_exact_gradient(model_folder, teacher, tmp_path, monkeypatch, batches, with_reward):
    """That of the reverse KL over the whole vocabulary, less the expected reward, for answers of one token."""
    gradients = looping.watch_gradients(monkeypatch)
    weight = 0.1
    settings = {"prompts": 1, "samples": 1000, "max_tokens": 1, "sampling.temperature": 0.5, "distill.weight": weight}
    rewarded = {"method": "rloo", "distill.enabled": True, "reward": looping.starts_in_hex} if with_reward else {}
    distil(model_folder(), teacher, tmp_path, **settings | rewarded)

    prompt = torch.from_numpy(batches[0].trees[0].root.tokens).long()[None]
    student = tiny.stock_model(model_folder())
    own = (student(prompt).logits[0, -1] / 0.5).log_softmax(-1)
    teachers = (tiny.stock_model(teacher)(prompt).logits[0, -1] / 0.5).log_softmax(-1)[: len(own)].detach()
    rewards = torch.tensor(looping.starts_in_hex(tiny.VOCABULARY)) * with_reward
    (own.exp() @ (weight * (own - teachers) - rewards)).backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(student)) < 0.1


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("settings", [{"sampling.temperature": 0.7, "engine.batch_tokens": 20}, AGENT])
def test_every_written_token_gets_its_own_log_ratio(model_folder, teacher, tmp_path, monkeypatch, batches, settings):
    gradients = looping.watch_gradients(monkeypatch)
    (row,) = distil(model_folder(), teacher, tmp_path, **settings).metrics
    student, stock = tiny.stock_model(model_folder()), tiny.stock_model(teacher)
    answers = [leaf for tree in batches[0].trees for leaf in tree.leaves()]
    turns = [turn for answer in answers for turn in answer.turns()]
    assert {Finish.LENGTH, Finish.STOP} <= {turn.finish for turn in turns}
    assert (len(turns) > len(answers)) == (settings is AGENT)

    # Half the squared log-ratio has the gradient -(teacher - student) * d student.
    gaps = torch.cat([tiny.flat_logprobs(student, turn) - tiny.flat_logprobs(stock, turn).detach() for turn in turns])
    (gaps.square().mean() / 2).backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(student)) < 1e-4
    assert row["distill/kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)
    assert (row["reward"], row["accuracy"], row["calls/verifier"], row["effective/prompts"]) == (None, None, 0, 1)


@pytest.mark.parametrize("settings", [{"method": "auto"}, GRAPH], ids=lambda own: own["method"])
def test_it_adds_to_another_methods_advantages(model_folder, teacher, tmp_path, batches, settings):
    added = {"distill.enabled": True, "distill.weight": 0.3, "reward": looping.starts_in_hex}
    distil(model_folder(), teacher, tmp_path, **settings | added)
    student, stock = tiny.stock_model(model_folder()), tiny.stock_model(teacher)
    assert any(value for group in batches[0].groups for value in group.original.values())
    for group in batches[0].groups:
        assert group.fresh.keys() == group.original.keys()
        for segment, advantage in group.fresh.items():
            expected = group.original[segment] + 0.3 * log_ratio(student, stock, segment)
            np.testing.assert_allclose(advantage, expected, atol=1e-4)


@pytest.mark.usefixtures("no_report")
def test_a_teacher_that_differs_only_in_its_end_token_has_nothing_to_teach(tmp_path, batches):
    """As a base model's instruct model would otherwise teach it never to stop."""
    other_end = tiny.VOCABULARY.index("<system>")
    model = tiny.stock_model(tiny.save_model("phi", tmp_path / "base"))
    model.lm_head.bias.data[[tiny.EOS, other_end]] = torch.tensor([2.0, -20.0])
    model.save_pretrained(tmp_path / "base")
    for weight in model.lm_head.parameters():
        weight.data[[tiny.EOS, other_end]] = weight.data[[other_end, tiny.EOS]]
    model.config.eos_token_id = model.generation_config.eos_token_id = other_end
    model.save_pretrained(shutil.copytree(tmp_path / "base", tmp_path / "instruct"))

    (row,) = distil(tmp_path / "base", tmp_path / "instruct", tmp_path / "run").metrics
    advantages = {answer: values for group in batches[0].groups for answer, values in group.fresh.items()}
    assert any(answer.finish is Finish.STOP for answer in advantages)
    assert max(np.abs(values).max() for values in advantages.values()) < 1e-4
    assert row["tokens/teacher"] == tiny.trie_size(advantages)
    assert all(len(tree.root.children) == 4 for tree in batches[0].trees)


@pytest.mark.usefixtures("no_report")
def test_a_policy_may_draw_padding_rows_that_its_teacher_lacks(model_folder, teacher, tmp_path, batches):
    (row,) = distil(teacher, model_folder(), tmp_path).metrics
    assert max(leaf.tokens.max() for tree in batches[0].trees for leaf in tree.leaves()) >= len(tiny.VOCABULARY)
    assert row["updates/taken"] == 1


def test_it_learns_within_a_budget_of_compute_and_resumes(model_folder, teacher, tmp_path, capsys):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    settings = {"steps": None, "samples": 1, "prompts": 12, "lr": 1e-2, "log.quiet": False, "resume": True}
    whole = distil(model_folder(), own, tmp_path / "whole", **settings, stop={"compute": 12_000}).metrics
    assert compute(whole[-2]) < 12_000 <= compute(whole[-1])
    assert whole[-1]["distill/kl"] < 0.7 * whole[0]["distill/kl"]
    size = whole[-1]["compute/teacher"] / whole[-1]["tokens/teacher"]
    assert size == pytest.approx((4 * 32 * (2 * 64 + 2 * 32 + 3 * 64) + 32 * 64) / (2 * 32 * 288 + 32 * 53), rel=0.01)
    said = capsys.readouterr().out
    assert "step 1    KL to teacher" in said and "no reward can judge" in said
    assert {json.loads(line)["correct"] for line in (tmp_path / "whole/samples.jsonl").open()} == {None}

    distil(model_folder(), own, tmp_path / "parts", **settings, stop={"compute": 3_000})
    moved = own.rename(tmp_path / "moved")
    parts = distil(model_folder(), moved, tmp_path / "parts", **settings, stop={"compute": 12_000}).metrics
    assert looping.timeless(parts) == looping.timeless(whole)
    with pytest.raises(RollwiseError, match="the teacher's files differ"):
        distil(model_folder(), model_folder("qwen2"), tmp_path / "parts", **settings)


@pytest.mark.usefixtures("no_report")
def test_a_run_and_its_adapter_teach_alike_and_the_reward_judges_held_out_problems(model_folder, tmp_path):
    run = looping.train(model_folder(), tmp_path / "run", **SMALL | {"lr": 0.05, "lora.rank": 2}).folder
    assert main(["export", str(run), "--adapter", "--out", str(tmp_path / "adapter")]) == 0
    judged = {"reward": looping.starts_in_hex, "eval.holdout": 4, "max_tokens": 40, "sampling.stop": list("0123456789")}
    by_run = distil(model_folder(), run, tmp_path / "a", **judged, controls={"enabled": True, "samples": 0})
    by_adapter = distil(model_folder(), tmp_path / "adapter", tmp_path / "b", **judged, lora={"rank": 2})
    before, step, after = by_run.metrics
    assert 0.01 < step["distill/kl"] == pytest.approx(by_adapter.metrics[1]["distill/kl"], abs=1e-4)
    assert before["eval/problems"] == after["eval/problems"] == 4
    assert by_adapter.metrics[1]["grad_norm"] > 0
    assert by_run.controls["examples"]


@pytest.mark.usefixtures("no_report")
def test_a_teacher_sees_the_pictures(model_folder, tmp_path, batches):
    student = seeing.save_model("qwen2_5_vl", tmp_path / "student")
    rows = [{"prompt": "what?", "images": [seeing.noise(seed)]} for seed in range(2)]
    (row,) = distil(student, shutil.copytree(student, tmp_path / "twin"), tmp_path / "run", rows).metrics
    assert max(np.abs(values).max() for group in batches[0].groups for values in group.fresh.values()) < 1e-4
    assert row["tokens/teacher"] > 0

    blind = shutil.copytree(model_folder(), tmp_path / "blind")
    transformers.AutoTokenizer.from_pretrained(student).save_pretrained(blind)
    with pytest.raises(RollwiseError, match="does not read them as the model does"):
        job_of(student, blind, data=rows)


def test_what_cannot_work_is_refused_before_any_model_loads(model_folder, teacher, tmp_path, monkeypatch):
    short = tiny.save_model("llama", tmp_path / "short", max_position_embeddings=10)
    monkeypatch.setattr(tiny, "VOCABULARY", tiny.SPECIAL + tiny.VOCABULARY[len(tiny.SPECIAL) :][::-1])
    foreign = tiny.save_model("llama", tmp_path / "foreign")
    for other, settings, message in [
        (foreign, {}, r"distill.teacher: .* has another vocabulary .* 46 of 53 tokens .* first '0' \(6\)"),
        (short, {}, "reads at most 10 tokens, and a prompt with its answer may have 14"),
        (model_folder(), {}, "is the model itself"),
        (tmp_path / "absent", {}, "distill.teacher: There is no model folder"),
        (None, {}, "needs a teacher"),
        (teacher, {"explore.enabled": True}, "asks no reward for explore"),
        (teacher, {"distill.enabled": False}, "learns only from its teacher"),
    ]:
        with pytest.raises(RollwiseError, match=message):
            job_of(model_folder(), other, **settings)


def test_tokens_that_the_policy_never_writes_may_differ(model_folder, tmp_path):
    def with_tokens(name, **added):
        folder = tiny.save_model("llama", tmp_path / name, vocab_size=64)
        words = tiny.tokenizer()
        words.add_special_tokens(added)
        words.save_pretrained(folder)
        return folder

    thinking = with_tokens("thinking", extra_special_tokens=["<think>"])
    assert job_of(with_tokens("padded", pad_token="<pad>"), model_folder()).teacher
    assert job_of(model_folder(), thinking).teacher
    with pytest.raises(RollwiseError, match="first '<think>'"):
        job_of(thinking, model_folder())


def test_a_teacher_with_another_chat_template_gets_a_warning(model_folder, teacher, caplog):
    job_of(model_folder(), teacher)
    assert "chat template" not in caplog.text
    job_of(model_folder(), teacher, chat={"template": "{{ messages[-1].content }}=?"})
    assert "where '=?' opens an answer" in caplog.text


def test_without_golds_nothing_is_held_out_and_estimates_count_the_teacher(model_folder, teacher):
    rows = [{"prompt": f"{number}+1"} for number in range(300)]
    assert job_of(model_folder(), teacher, data=rows, steps=100).held_out is None
    assert job_of(model_folder(), teacher, data=[row | {"answer": "1"} for row in rows], steps=100).held_out

    taught = job_of(model_folder(), teacher)
    plain = job_of(model_folder(), None, method="grpo", reward=looping.never)
    machine = Machine.here(plain.config.engine)
    more_memory = estimate_memory(taught, machine).resident - estimate_memory(plain, machine).resident
    assert more_memory == pytest.approx(4 * len(looping.weights(teacher)))
    speed = Speed(flops=1e6, bandwidth=1e12, itemsize=4)
    assert Cost(taught).seconds(speed, 8) / Cost(plain).seconds(speed, 8) == pytest.approx((4 + 2.54) / 4, rel=0.02)
