import shutil

import peft
import pytest
import tiny
import torch
import transformers
from looping import ROWS, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollwise import evaluate
from rollwise.cli import main
from rollwise.runs import export

IDS = torch.arange(6, 30)[None]


@pytest.fixture
def lora_run(model_folder, tmp_path):
    own = {"lora.rank": 4, "sampling.stop_tokens": ["?"], "chat.template": tiny.TEMPLATE + ":", "lr": 1e-2}
    return train(model_folder(), tmp_path / "run", steps=3, checkpoint_every=2, **own).folder


def test_adapter_and_merged_model_agree_and_carry_template_and_stop_ids(model_folder, lora_run, tmp_path):
    assert main(["export", str(lora_run), "--out", str(tmp_path / "merged")]) == 0
    assert main(["export", str(lora_run), "--adapter", "--out", str(tmp_path / "adapter")]) == 0
    assert torch.equal(weights(tmp_path / "merged"), weights(lora_run / "model"))
    merged, base = tiny.stock_model(tmp_path / "merged")(IDS).logits, tiny.stock_model(model_folder())
    assert not torch.allclose(base(IDS).logits, merged, atol=0.05)
    assert torch.allclose(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(IDS).logits, merged, atol=1e-4)

    results = []
    for folder in (tmp_path / "merged", tmp_path / "adapter"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE + ":"
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [
            tiny.EOS,
            tiny.VOCABULARY.index("?"),
        ]
        results.append(evaluate(folder, ROWS, samples=4, max_tokens=40))
        assert train(folder, tmp_path / f"from-{folder.name}", steps=1, samples=16).metrics[0]["updates/taken"] == 1
    assert results[0] | {"protocol_of": None} == results[1] | {"protocol_of": None}


def test_any_checkpoint_exports_even_away_from_its_run(lora_run, tmp_path):
    alone = shutil.copytree(lora_run / "checkpoints/step-000002", tmp_path / "alone")
    assert main(["export", str(alone), "--out", str(tmp_path / "early")]) == 0
    assert not torch.equal(weights(tmp_path / "early"), weights(lora_run / "model"))


def test_an_export_that_does_not_match_is_not_kept(lora_run, tmp_path, monkeypatch, capsys, model_folder):
    monkeypatch.setattr(export, "save_model", lambda policy, folder, *_, **__: shutil.copytree(model_folder(), folder))
    assert main(["export", str(lora_run), "--out", str(tmp_path / "bad")]) == 2
    assert "log-probs are off" in capsys.readouterr().err and not (tmp_path / "bad").exists()


def test_export_refuses_what_it_cannot_do(model_folder, tmp_path, capsys):
    run, out = str(train(model_folder(), tmp_path / "run", steps=1).folder), str(tmp_path / "out")
    cases = {
        "has no adapter": [run, "--adapter", "--out", out],
        "overwrites nothing": [run, "--out", run],
        "no checkpoint is the best": [run, "--best", "--out", out],
        "not the model that this run started from": [run, "--model", f"{run}/model", "--out", out],
        "neither a checkpoint nor a run": [str(tmp_path), "--out", out],
    }
    for message, argv in cases.items():
        assert main(["export", *argv]) == 2 and message in capsys.readouterr().err


def test_metrics_reach_tensorboard_and_wandb(model_folder, tmp_path, monkeypatch):
    import wandb

    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda self, row: (logged.append(row), log(self, row)))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    rows = train(model_folder(), tmp_path, steps=3, log={"to": ["tensorboard", "wandb"]}).metrics
    wandb.teardown()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert [(event.step, event.value) for event in events] == [(row["step"], row["reward"]) for row in rows]
    assert logged == rows and list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
