"""The whole loop, on tiny models."""

import json
import math
from statistics import fmean

import numpy as np
import pytest
import tiny
import torch
import transformers
from looping import ROWS, always, never, starts_in_hex, steps, timeless, train, watch_gradients, weights

from rollwise import RollwiseError, evaluate
from rollwise.rollout.task import Task

ECHO = [{"prompt": f"{a}{b}", "answer": str(b)} for a in "abcdefgh" for b in range(3)]


def echoes(completions, answer, **_):
    return [float(text[:1] == gold) for text, gold in zip(completions, answer, strict=True)]


@pytest.mark.parametrize("settings", [{}, {"method": "dr-grpo"}, {"method": "dapo"}, {"lora.rank": 8}], ids=str)
def test_a_tiny_model_learns_an_answer_that_depends_on_the_prompt(tmp_path, settings):
    model = tiny.save_model("llama", tmp_path / "base", initializer_range=0.1)
    shape = {"prompts": 8, "samples": 48, "max_tokens": 1, "steps": 80, "lr": 2e-3, "rewards.overlong": 0}
    result = train(
        model,
        tmp_path / "run",
        echoes,
        ECHO,
        eval={"holdout": 6},
        chat={"template": "none"},
        **shape | settings,
    )
    assert result.metrics[0]["eval/accuracy"] < 0.4
    assert result.metrics[-1]["eval/accuracy"] > 0.8  # a constant answer gets at most half
    assert evaluate(result.model, ECHO, echoes, max_tokens=1)["accuracy"] > 0.9


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba"])
def test_hybrid_and_recurrent_models_learn(model_folder, tmp_path, caplog, family):
    rows = steps(train(model_folder(family), tmp_path, steps=15, samples=8, max_tokens=3, lr=5e-3))
    assert ("takes the flat path" in caplog.text) == (family == "mamba")
    assert fmean(row["reward"] for row in rows[-3:]) > fmean(row["reward"] for row in rows[:3]) + 0.3


def test_the_run_folder_has_the_stable_files_and_names(model_folder, tmp_path):
    result = train(model_folder(), tmp_path, steps=3, prompts=5, samples=3, loss={"kl": 0.1})  # nothing divides
    assert {"config.yaml", "metrics.jsonl", "checkpoints", "model"} <= {path.name for path in tmp_path.iterdir()}
    names = """reward reward_std rewards/starts_in_hex/mean frac_reward_zero_std completions/mean_length entropy kl
    completions/clipped_ratio clip_ratio/region_mean loss grad_norm learning_rate step_time tokens/replayed
    sampling/sampling_logp_difference/mean"""
    assert set(names.split()) <= result.metrics[0].keys()
    assert [row["step"] for row in result.metrics] == [1, 2, 3]
    generated = sum(15 * row["completions/mean_length"] for row in result.metrics)
    assert result.metrics[-1]["tokens/generated"] == result.metrics[-1]["tokens/trained"] == round(generated)
    assert result.metrics[-1]["calls/verifier"] == 45
    assert result.metrics[0]["kl"] < 1e-9 < result.metrics[-1]["kl"]
    assert transformers.AutoModelForCausalLM.from_pretrained(result.model).dtype == torch.float32
    assert not torch.equal(weights(result.model), weights(model_folder()))


def test_the_stop_token_is_trained_although_it_is_also_the_pad_token(model_folder, tmp_path):
    def stops_at_once(completion_ids, **_):
        return [float(ids == [tiny.EOS]) for ids in completion_ids]

    rows = steps(train(model_folder(), tmp_path, stops_at_once, steps=25, samples=32, max_tokens=2, lr=5e-3))
    assert rows[0]["reward"] < 0.2 and rows[-1]["reward"] > 0.8


def test_the_prompt_is_the_same_in_training_and_evaluation_with_one_bos(model_folder, tmp_path, monkeypatch):
    seen, new_tree = set(), Task.new_tree

    def watched(self, *args):
        tree = new_tree(self, *args)
        seen.add(tiny.tokenizer().decode(tree.root.tokens))
        return tree

    monkeypatch.setattr(Task, "new_tree", watched)
    chat = {
        "system": "be brief",
        "chat": {"args": {"enable_thinking": True}, "template": tiny.TEMPLATE + "?"},
    }
    result = train(model_folder(), tmp_path, data=ROWS[:1], steps=1, eval={"data": ROWS[1:2]}, **chat)
    evaluate(model_folder(), ROWS[:1], max_tokens=2, **chat)
    evaluate(result.folder, ROWS[:1], max_tokens=2, system="be brief", chat={"args": {"enable_thinking": True}})
    assert seen == {f"<s><system>be brief<user>{row['prompt']}<bot>think:?" for row in ROWS[:2]}


def test_the_result_is_independent_of_the_micro_batch_budget(model_folder, tmp_path, monkeypatch):
    seen = watch_gradients(monkeypatch)
    for budget in (10_000, 13):
        train(model_folder(), tmp_path / str(budget), steps=1, method="dapo", engine={"batch_tokens": budget})
    assert tiny.relative_error(*seen) < 1e-5


def test_mini_batches_and_passes_take_several_clipped_steps(model_folder, tmp_path):
    optim = {"mini_batches": 2, "passes": 3}
    (row,) = steps(train(model_folder(), tmp_path, steps=1, samples=16, lr=1e-2, optim=optim))
    assert row["updates/taken"] == 6 and row["clip_ratio/region_mean"] > 0
    assert row["tokens/trained"] == 3 * row["tokens/generated"]


def test_schedules_warm_up_and_decay(model_folder, tmp_path):
    def rates(schedule):
        result = train(
            model_folder(),
            tmp_path / schedule,
            steps=6,
            lr=1,
            reward=never,
            optim={"schedule": schedule, "warmup": 1 / 3},
        )
        return [row["learning_rate"] for row in result.metrics]

    assert rates("constant") == pytest.approx([0.5, 1, 1, 1, 1, 1])
    assert rates("linear") == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    assert rates("cosine") == pytest.approx([0.5, 1, *((1 + math.cos(math.pi * i / 4)) / 2 for i in range(4))])


@pytest.mark.parametrize("length", [{"steps": 6}, {"stop.tokens": 6 * 16, "max_tokens": 1}], ids=["steps", "tokens"])
def test_a_warm_up_in_steps_ends_after_them_under_any_stopping_rule(length, model_folder, tmp_path):
    optim = {"schedule": "linear", "warmup_steps": 2}
    result = train(model_folder(), tmp_path, lr=1, reward=never, optim=optim, **length)
    assert [row["learning_rate"] for row in result.metrics] == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    with pytest.raises(RollwiseError, match="not both"):
        train(model_folder(), tmp_path, optim=optim | {"warmup": 0.1})


def test_each_stopping_rule_ends_the_run(model_folder, tmp_path):
    def run(name, **settings):
        return train(model_folder(), tmp_path / name, **settings).metrics

    assert [row["calls/verifier"] // 4 for row in run("sweep", prompts=5)] == [5, 10, 12]
    assert run("epochs", stop={"epochs": 2})[-1]["epoch"] == 2
    *_, before, last = run("tokens", stop={"tokens": 400}, steps=100)
    assert before["tokens/generated"] < 400 <= last["tokens/generated"]
    assert len(run("time", stop={"minutes": 1e-9}, steps=100)) == 1


def test_dapo_fills_the_batch_with_mixed_groups_and_counts_the_rest(model_folder, tmp_path):
    rows = steps(train(model_folder(), tmp_path / "a", steps=4, samples=2, method="dapo", resample={"limit": 20}))
    drawn = np.diff([0] + [row["calls/verifier"] / 2 for row in rows])
    assert [round(row["effective/prompts"] * n) for row, n in zip(rows, drawn, strict=True)] == [4] * 4
    assert rows[-1]["calls/verifier"] > 4 * 4 * 2
    assert rows[-1]["tokens/trained"] + rows[-1]["tokens/discarded"] == rows[-1]["tokens/generated"]

    (row,) = steps(train(model_folder(), tmp_path / "b", never, steps=1, method="dapo", max_tokens=60))
    assert row["calls/verifier"] == 4 * 4 * 4 and row["updates/taken"] == 0  # bounded
    assert row["frac_reward_zero_std"] < 1  # the length penalty made rewards differ, which is no signal


def test_evaluating_leaves_the_training_run_untouched(model_folder, tmp_path):
    held = {"data": [{"prompt": "9+9", "answer": "18"}], "every": 1, "samples": 4, "temperature": 1}
    plain = train(model_folder(), tmp_path / "a", steps=5, method="repo")
    watched = train(model_folder(), tmp_path / "b", steps=5, method="repo", eval=held)
    assert [row["step"] for row in watched.metrics if "eval/pass@4" in row] == [0, 1, 2, 3, 4, 5]
    assert timeless(steps(watched)) == timeless(steps(plain))
    assert torch.equal(weights(watched.model), weights(plain.model))


def test_seeds_differ_and_a_seed_repeats(model_folder, tmp_path):
    a, b, c = (
        weights(train(model_folder(), tmp_path / str(i), steps=2, seed=s).model) for i, s in enumerate([1, 1, 2])
    )
    assert torch.equal(a, b) and not torch.equal(a, c)


@pytest.mark.parametrize(
    ("reward", "settings", "advice"),
    [
        (
            never,
            {"max_tokens": 60},
            "all rewards are equal, so no answer is better than another. Check --reward",
        ),
        (always, {"max_tokens": 60}, "every answer is right"),
        (
            starts_in_hex,
            {"max_tokens": 1, "prompts": 1, "steps": 1},
            "truncated at 1 tokens. Raise --max-tokens",
        ),
        (starts_in_hex, {"samples": 1}, "Raise samples"),
        (starts_in_hex, {"rewards.threshold": 1.1}, "gives credit but stays below 1.1"),
        (lambda completions: [None] * len(completions), {}, "no answer has a reward"),
        (starts_in_hex, {"method": "graphpo", "graph.state": lambda *_: None}, "No states merge"),
        (starts_in_hex, {"method": "tree", "samples": 16, "max_tokens": 200}, "under half as many as --samples"),
        (starts_in_hex, {"replay.strategy": "reward"}, "replay.strategy will have no effect"),
        (starts_in_hex, {"order.visits": 5}, "order.visits will have no effect"),
    ],
)
def test_a_run_that_cannot_learn_says_why(model_folder, tmp_path, caplog, reward, settings, advice):
    train(model_folder(), tmp_path, reward, **{"steps": 3} | settings)
    assert advice in caplog.text


def test_a_healthy_run_warns_of_nothing(model_folder, tmp_path, caplog):
    train(model_folder(), tmp_path, steps=4, max_tokens=60)
    assert [record.message for record in caplog.records if record.name.startswith("rollwise")] == []


def test_none_takes_an_answer_out_of_its_group(model_folder, tmp_path):
    def only_first(completions, **_):
        return [None if index % 4 else 1.0 for index in range(len(completions))]

    (row,) = steps(train(model_folder(), tmp_path, only_first, steps=1))
    assert row["reward"] == 1 and row["updates/taken"] == 0  # as zeros, they would have made a gradient


def test_trl_and_verl_functions_train_unchanged(model_folder, tmp_path):
    from trl.rewards import accuracy_reward, think_format_reward

    async def logs(completions, trainer_state, log_metric, log_extra, **_):
        log_metric("seen_step", trainer_state.global_step)
        log_extra("size", [len(completion[0]["content"]) for completion in completions])
        return [0.0] * len(completions)

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str[:1].isdigit()), "empty": not solution_str}

    data = [{"prompt": [{"role": "user", "content": row["prompt"]}], "solution": row["answer"]} for row in ROWS]
    result = train(model_folder(), tmp_path, [compute_score, accuracy_reward, think_format_reward, logs], data, steps=2)
    last = result.metrics[-1]
    assert last["updates/taken"] == 1 and last["seen_step"] == 1
    assert last["rewards/accuracy_reward/errors"] == last["rewards/think_format_reward/mean"] == 0
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == 8 and all(sample["size"] == len(sample["response"]) for sample in samples)
    scores = evaluate(result.model, data, [accuracy_reward, think_format_reward], max_tokens=8)
    assert scores["verifier_failures"] == 0 and "rewards/think_format_reward/mean" in scores


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": [{"prompt": "1+1"}], "reward": "math"}, "needs a gold answer"),
        ({"reward": "maths"}, "Did you mean 'math'"),
        ({"max_tokens": 20_000}, "whole context is 20000"),
        ({"dataset": {"max_prompt_tokens": 3}}, "longer than 3 tokens"),
        ({"method": "graphpo", "graph.state": "none", "graph.edge_tokens": 8}, "do not fit max_tokens"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(model_folder, tmp_path, monkeypatch, settings, message):
    monkeypatch.delattr("rollwise.learner.engine.load_policy")
    with pytest.raises(RollwiseError, match=message):
        train(model_folder(), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_remote_code_runs_only_when_asked(tmp_path):
    folder = tmp_path / "model"
    tiny.save_model("llama", folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    with pytest.raises(RollwiseError, match=r"engine\.trust_remote_code"):
        train(folder, tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_the_real_model_takes_the_tuned_path_and_agrees_with_itself(tmp_path):
    def alternates(completions, **_):
        return [index % 2 for index in range(len(completions))]

    shape = {
        "steps": 2,
        "prompts": 1,
        "samples": 2,
        "max_tokens": 4,
        "lora.rank": 2,
        "sampling.temperature": 0.8,
    }
    rows = steps(train("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, alternates, "generated:words,count=8", **shape))
    kernels = json.loads((tmp_path / "run.json").read_text())["kernels"]
    tolerance = {"fused-int16": 0.01, "fused-bfloat16": 0.1}.get(kernels, 1e-4)
    assert kernels.startswith("fused")
    assert all(row["sampling/sampling_logp_difference/mean"] < tolerance and row["updates/taken"] for row in rows)
    assert rows[-1]["tokens/learner"] == rows[-1]["tokens/prefilled"] + rows[-1]["tokens/decoded"]
