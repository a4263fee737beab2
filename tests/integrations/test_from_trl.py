"""`Trainer.from_trl`, on TRL's real configurations."""

import dataclasses
import importlib.metadata
import json
import re
import runpy
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl
from looping import ROWS, starts_in_hex, steps, weights, write_rows

from rollwise import RollwiseError, Trainer

QUICK_START = Path(__file__).parents[2] / "examples/trl_quick_start.py"
CHATS = [{"prompt": [{"role": "user", "content": f"{n}+{n}"}], "solution": str(2 * n)} for n in range(2)]


def translated(*, held=None, **fields):
    args = trl.GRPOConfig(use_cpu=True, **fields)
    return Trainer.from_trl("m", starts_in_hex, args, CHATS, held)._config.values()


def test_trls_quick_start_runs_with_two_lines_changed(model_folder, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", importlib.metadata.metadata("trl")["Description"], re.DOTALL)
    theirs = next(block for block in blocks if "from trl import GRPOTrainer" in block)
    theirs, ours = set(theirs.splitlines()), set(QUICK_START.read_text().splitlines()[1:])
    assert len(ours - theirs) == len(theirs - ours) == 2

    monkeypatch.chdir(tmp_path)  # where the script's names are folders
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    shutil.copytree(model_folder(), "Qwen/Qwen2.5-0.5B-Instruct")
    Path("trl-lib/DeepMath-103K").mkdir(parents=True)
    write_rows(Path("trl-lib/DeepMath-103K/train.jsonl"), CHATS[:1])
    runpy.run_path(str(QUICK_START))
    (run,) = Path("runs").iterdir()
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["learning_rate"] for row in rows] == pytest.approx([1e-6, 2e-6 / 3, 1e-6 / 3])
    assert all("rewards/accuracy_reward/mean" in row for row in rows) and (run / "model/model.safetensors").exists()


def test_a_translated_run_ends_with_the_weights_of_trls_own(model_folder, tmp_path):
    """Both get the same answers: three rollouts of two updates each."""
    drawn = []

    def reward(completion_ids, **_):
        drawn.append(completion_ids)
        return [sum(ids) % 7 / 6 for ids in completion_ids]

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return drawn[self.state.global_step // 2], None, None

    def config(name):
        return trl.GRPOConfig(
            output_dir=tmp_path / name,
            use_cpu=True,
            bf16=False,
            max_steps=6,
            save_steps=2,
            num_iterations=2,
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            max_grad_norm=0.1,
            num_generations=4,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_completion_length=12,
            temperature=0.8,
            loss_type="dr_grpo",
            scale_rewards="none",
            epsilon=0.1,
            epsilon_high=0.15,
            delta=1.3,
            beta=0.1,
            use_bias_correction_kl=False,
            shuffle_dataset=False,
        )

    rows = datasets.Dataset.from_list(ROWS[:6])  # text prompts, which TRL passes raw
    ours = Trainer.from_trl(model_folder(), reward, config("ours"), rows).train()
    theirs = Replaying(model_folder(), reward, config("theirs"), rows)
    theirs.train()
    theirs.save_model(tmp_path / "theirs")
    assert ours.folder == tmp_path / "ours" and len(ours.metrics) == 3 and drawn[:3] == drawn[3:]
    assert len(list(tmp_path.glob("ours/checkpoints/*"))) == len(list(tmp_path.glob("theirs/checkpoint-*"))) == 3
    start = weights(model_folder())
    assert tiny.relative_error(weights(ours.model) - start, weights(tmp_path / "theirs") - start) < 0.01


def test_objects_and_callbacks_go_through(model_folder, tmp_path):
    seen = []

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            seen.append(args)
            control.should_training_stop = state.global_step == 2

    args = trl.GRPOConfig(tmp_path, use_cpu=True, max_completion_length=6, eval_strategy="steps", eval_steps=1)
    result = Trainer.from_trl(
        model=tiny.stock_model(model_folder()),
        reward_funcs=[starts_in_hex],
        args=args,
        train_dataset=ROWS[:8],
        eval_dataset=ROWS[8:],
        processing_class=tiny.tokenizer(),
        callbacks=[Stop()],
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj"]),
        lr=1e-2,
    ).train()
    assert len(steps(result)) == 2 and len(result.metrics) == 5 and seen == [args, args]
    before, after = (tiny.stock_model(folder).state_dict() for folder in (model_folder(), result.model))
    assert {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])} == {"q_proj"}


def test_without_a_configuration_it_has_trls_defaults(caplog):
    assert Trainer.from_trl("m", starts_in_hex, None, CHATS, engine={"device": "cpu"})._config.values() == translated()
    assert not caplog.text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"loss_type": "cispo"}, {"method": "cispo", "loss.clip_high": 4, "credit.average": "token"}),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "steps_per_generation": 4},
            {"method": "gspo", "loss.clip_high": 3e-4, "prompts": 4, "optim.mini_batches": 4},
        ),
        ({"steps_per_generation": 2, "gradient_accumulation_steps": 6}, {"prompts": 6, "optim.mini_batches": 1}),
        (
            {"num_iterations": 2, "max_steps": 100, "warmup_steps": 10, "save_steps": 20, "save_total_limit": 5},
            {"steps": 50, "stop.epochs": None, "optim.warmup_steps": 5, "checkpoint_every": 10, "checkpoint.keep": 5},
        ),
        ({"save_strategy": "epoch"}, {"checkpoint_every": 2, "checkpoint.keep": None}),
        ({"save_steps": 0.5, "save_total_limit": 0}, {"checkpoint_every": 3, "checkpoint.keep": None}),
        ({"save_steps": 0.1, "max_steps": 50}, {"checkpoint_every": 5}),
        ({"warmup_steps": 0.1, "lr_scheduler_type": "cosine"}, {"optim.warmup": 0.1, "optim.schedule": "cosine"}),
        ({"warmup_steps": 10, "lr_scheduler_type": "constant"}, {"optim.warmup_steps": 0}),
        ({"max_grad_norm": 0, "bf16": False}, {"optim.max_grad_norm": None, "engine.dtype": "float32"}),
        ({"held": CHATS, "eval_strategy": "epoch", "num_train_epochs": 2}, {"eval.points": 2}),
        ({"report_to": "tensorboard", "top_k": 40}, {"log.to": ["tensorboard"], "sampling.top_k": 40}),
        ({"push_to_hub": True, "output_dir": "a/mine"}, {"hub.repo": "mine", "hub.private": True, "out": "a/mine"}),
    ],
)
def test_fields_become_settings(fields, expected):
    settings = translated(**fields)
    assert {key: settings[key] for key in expected} == expected


def test_all_that_would_learn_something_else_are_refused_together():
    fields = {"loss_type": "sapo", "scale_rewards": "batch", "min_p": 0.1, "entropy_coef": 0.1, "optim": "sgd"}
    with pytest.raises(RollwiseError, match="cannot honour") as refusal:
        translated(**fields, steps_per_generation=3, gradient_accumulation_steps=2)
    assert set(re.findall(r"(\w+)=", str(refusal.value))) == {*fields, "steps_per_generation"}


def test_so_is_a_field_that_rollwise_has_never_heard_of():
    newer = dataclasses.make_dataclass("Newer", [("novelty", int, 0)], bases=(trl.GRPOConfig,))
    Trainer.from_trl("m", starts_in_hex, newer(use_cpu=True), CHATS)
    with pytest.raises(RollwiseError, match="novelty=1"):
        Trainer.from_trl("m", starts_in_hex, newer(use_cpu=True, novelty=1), CHATS)
    with pytest.raises(RollwiseError, match="not a SFTConfig"):
        Trainer.from_trl("m", starts_in_hex, trl.SFTConfig(use_cpu=True), CHATS)


def test_a_method_goes_over_the_translated_loss_and_foreign_arguments_are_named():
    config = Trainer.from_trl("m", starts_in_hex, trl.GRPOConfig(use_cpu=True), CHATS, method="rloo")._config
    assert (config.credit.rule, config.credit.average, config.loss.ratio) == ("leave-one-out", "sum", "product")
    with pytest.raises(RollwiseError, match="cannot honour GRPOTrainer's rollout_func"):
        Trainer.from_trl("m", starts_in_hex, None, CHATS, rollout_func=print)


def test_overrides_leave_nothing_of_the_translation_behind(caplog):
    def config(fields, **own):
        return Trainer.from_trl("m", starts_in_hex, trl.GRPOConfig(use_cpu=True, **fields), CHATS, **own)._config

    assert config({}, steps=1000).stop.epochs is None and config({"max_steps": 9}, stop={"epochs": 2}).steps is None
    assert config({"epsilon_high": 0.4}, method="dapo").loss.clip_high == 0.28
    assert "loss.clip_high = 0.28" in caplog.text
    with pytest.raises(RollwiseError, match="method of its own"):
        config({"loss_type": "cispo"}, method="repo")
    with pytest.raises(RollwiseError, match="hub_revision"):
        config({"push_to_hub": True, "hub_revision": "trial"})


def test_a_mixtures_text_prompts_go_in_raw(caplog):
    config = Trainer.from_trl("m", starts_in_hex, mixture={"sums": {"data": ROWS}})._config
    assert config.chat.template == "none"


@pytest.mark.parametrize(("fields", "named"), [({"top_k": 5}, "top_k=5"), ({"top_p": 0.9}, "top_p")])
def test_near_counterparts_are_not_passed_off_as_exact(caplog, fields, named):
    translated(**fields)
    assert named in caplog.text


def test_the_others_are_named_in_warnings(caplog):
    translated(beta=0.04, use_vllm=True, logging_steps=1, hub_token="not-to-be-shown")
    differences, idle = caplog.messages
    assert "use_bias_correction_kl=True" in differences
    assert idle.endswith("no effect: logging_steps, hub_token, use_vllm.")


def test_a_loss_type_given_as_a_setting_gets_no_wrong_guess():
    with pytest.raises(RollwiseError, match=r"^Unknown setting 'loss_type'. It is TRL's: rollwise.Trainer.from_trl"):
        Trainer("m", "d", loss_type="cispo")
