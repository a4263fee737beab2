"""transformers' callbacks, unchanged."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from looping import ROWS, SMALL, steps, timeless, train, weights, write_rows
from transformers import EarlyStoppingCallback, TrainerCallback

from rollwise import RollwiseError
from rollwise.cli import main

pytestmark = pytest.mark.usefixtures("no_report")

EVENTS = "init_end train_begin epoch_begin step_begin step_end log epoch_end evaluate save train_end"


class Listener(TrainerCallback):
    def __init__(self):
        self.heard = []
        for event in EVENTS.split():
            setattr(
                self, f"on_{event}", lambda args, state, control, event=event, **more: self.hear(event, state, more)
            )

    def hear(self, event, state, more):
        self.heard.append((event, state.global_step, more))

    def of(self, event):
        return [(step, more) for own, step, more in self.heard if own == event]


class At(TrainerCallback):
    def __init__(self, step=2, flag="should_training_stop"):
        self.step, self.flag = step, flag

    def on_step_end(self, args, state, control, **kwargs):
        setattr(control, self.flag, state.global_step == self.step)


def right_until_step_two(completions, trainer_state, **_):
    return [float(trainer_state.global_step <= 2)] * len(completions)


def test_events_come_in_the_order_of_transformers_own_trainer(model_folder, tmp_path):
    ours, theirs = Listener(), Listener()
    train(model_folder(), tmp_path / "a", data=ROWS[:8], steps=3, checkpoint_every=3, callbacks=[ours])
    args = transformers.TrainingArguments(
        tmp_path / "b", per_device_train_batch_size=4, max_steps=3, logging_steps=1, use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": [1, 7], "labels": [1, 7]}] * 8
    transformers.Trainer(tiny.stock_model(model_folder()), args, train_dataset=rows, callbacks=[theirs]).train()
    found, expected = ([f"{event} {step}" for event, step, _ in each.heard] for each in (ours, theirs))
    del expected[-2]  # its summary of the run
    expected[-3:-1] = expected[-2], expected[-3]  # it saves before the epoch's end, and we after
    assert found == expected


def test_a_callback_reads_metrics_samples_and_checkpoints(model_folder, tmp_path):
    listener = Listener()
    result = train(model_folder(), tmp_path, steps=2, eval={"holdout": 3}, callbacks=listener)
    for (step, more), row in zip(listener.of("step_end"), steps(result), strict=True):
        assert step == row["step"] and sum(each["reward"] for each in more["samples"]) / 16 == row["reward"]
    assert [more["logs"] for _, more in listener.of("log") if "reward" in more["logs"]] == steps(result)
    step, last = listener.of("evaluate")[-1]
    assert (step, last["metrics"]["eval_accuracy"]) == (2, result.metrics[-1]["eval/accuracy"])
    assert sum(each["correct"] for each in last["samples"]) / 3 == last["metrics"]["eval_accuracy"]
    assert (listener.of("save")[-1][1]["checkpoint"] / "state.json").exists()
    assert len((tmp_path / "samples.jsonl").read_text().splitlines()) == 2 * 4


@pytest.mark.parametrize("lora", [0, 2])
def test_generating_in_a_callback_sees_the_trained_model_and_changes_nothing(lora, tmp_path):
    model = tiny.save_model("llama", tmp_path / "model", attention_dropout=0.5)
    prompt = torch.tensor([[1, 7, 8]])

    class Chatty(TrainerCallback):
        def on_step_end(self, args, state, control, model, processing_class, **kwargs):
            self.logits = model(prompt).logits.detach()
            self.text = processing_class.decode(model.generate(prompt, max_new_tokens=3, do_sample=True)[0])
            model.train()

    chatty = Chatty()
    result = train(model, tmp_path / "a", steps=2, lora={"rank": lora}, callbacks=[chatty])
    assert chatty.text.startswith("<s>12")
    torch.testing.assert_close(chatty.logits, tiny.stock_model(result.model)(prompt).logits, atol=1e-4, rtol=0)
    assert weights(result.model).equal(weights(train(model, tmp_path / "b", steps=2, lora={"rank": lora}).model))


def test_a_stopped_run_is_whole_and_resumes_like_an_unbroken_one(model_folder, tmp_path):
    settings = {"steps": 4, "eval.holdout": 3}
    stopped = train(model_folder(), tmp_path / "a", callbacks=[At(2)], **settings)
    assert [row["step"] for row in stopped.metrics] == [0, 1, 2, 2]
    assert weights(stopped.model).equal(weights(train(model_folder(), tmp_path / "b", **settings | {"steps": 2}).model))
    resumed = train(model_folder(), tmp_path / "a", resume=True, **settings)
    assert timeless(steps(resumed)) == timeless(steps(train(model_folder(), tmp_path / "c", **settings)))


def test_early_stopping_keeps_its_count_through_a_failure(model_folder, tmp_path):
    class Broken(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            if state.global_step == 3:
                raise KeyError("mine")

    def run(*more):
        callbacks = [EarlyStoppingCallback(early_stopping_patience=3), *more]
        held = {"holdout": 3, "every": 1}
        return train(
            model_folder(), tmp_path, right_until_step_two, steps=9, eval=held, resume=True, callbacks=callbacks
        )

    with pytest.raises(KeyError, match="mine"):
        run(Broken)
    assert (tmp_path / "checkpoints/step-000003").exists()
    assert steps(run())[-1]["step"] == 4  # the best is step 1, and 2, 3 and 4 do not beat it


def test_an_early_stop_holds_until_the_run_gets_another_length(model_folder, tmp_path):
    def run(steps):
        settings = {"steps": steps, "eval.holdout": 3, "eval.every": 1, "callbacks": [EarlyStoppingCallback()]}
        return train(model_folder(), tmp_path, right_until_step_two, resume=True, **settings)

    stopped = run(9)
    (stopped.model / "mine.txt").touch()
    assert steps(stopped)[-1]["step"] == 2 and run(9).metrics == stopped.metrics
    assert (stopped.model / "mine.txt").exists()
    shutil.rmtree(stopped.model)  # as if killed before it was written
    assert run(9).metrics == stopped.metrics and stopped.model.exists()
    assert steps(run(10))[-1]["step"] == 3


def test_a_callback_can_ask_for_a_checkpoint_an_evaluation_or_no_step_at_all(model_folder, tmp_path):
    asking = [At(1, "should_save"), At(2, "should_evaluate"), listener := Listener()]
    train(model_folder(), tmp_path / "a", right_until_step_two, steps=4, eval={"holdout": 3}, callbacks=asking)
    assert [step for step, _ in listener.of("evaluate")] == [0, 2, 4]
    assert [step for step, _ in listener.of("save")] == [1, 2, 4]

    class AtOnce(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            return transformers.TrainerControl(should_training_stop=True)

    result = train(model_folder(), tmp_path / "b", callbacks=[AtOnce])
    assert result.metrics == [] and weights(result.model).equal(weights(model_folder()))


def test_the_command_line_names_a_callback_and_cannot_bring_back_one_from_python(model_folder, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "import transformers\n"
        "class Stop(transformers.TrainerCallback):\n"
        "    def on_step_end(self, args, state, control, **kwargs): control.should_training_stop = True\n"
    )
    train(
        model_folder(), tmp_path / "a", data=write_rows(tmp_path / "d.jsonl"), callbacks=[At(2)], **{"log.quiet": False}
    )
    assert "cannot repeat this run, since these came from Python: callbacks" in capsys.readouterr().out
    repeat = ["train", f"{tmp_path}/a/config.yaml", "--out", f"{tmp_path}/b"]
    assert main(repeat) == 2 and "<At given in Python>" in capsys.readouterr().err
    assert main([*repeat, "--callbacks", f"{tmp_path}/own.py:Stop"]) == 0
    assert json.loads((tmp_path / "b/metrics.jsonl").read_text())["step"] == 1
    assert main([*repeat, "--resume", "--callbacks", "null"]) == 0
    assert len((tmp_path / "b/metrics.jsonl").read_text().splitlines()) == len(ROWS) / SMALL["prompts"]


def test_what_has_no_meaning_here_is_named(model_folder, tmp_path, caplog):
    class Curious(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs): ...

        def on_train_begin(self, args, state, control, **kwargs):
            return args.deepspeed

    with pytest.raises(AttributeError, match=r"no counterpart of args\.deepspeed"):
        train(model_folder(), tmp_path / "a", callbacks=[Curious()])
    assert "Curious has on_pre_optimizer_step, which rollwise never calls" in caplog.text
    with pytest.raises(RollwiseError, match=r"no transformers\.TrainerCallback"):
        train(model_folder(), tmp_path / "b", callbacks=[print])
    for flag, message in [("should_epoch_stop", "cannot skip"), ("should_evaluate", "Give the run eval.data")]:
        with pytest.raises(RollwiseError, match=message):
            train(model_folder(), tmp_path / flag, callbacks=[At(1, flag)])
        assert (tmp_path / flag / "checkpoints/step-000001").exists()
