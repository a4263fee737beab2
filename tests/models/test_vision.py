"""Vision models through the real loop, against the stock model on whole sequences."""

import json

import looping
import pytest
import seeing
import tiny
import torch
import transformers
from safetensors.torch import load_file

from rollwise import RollwiseError, evaluate
from rollwise.cli import main
from rollwise.learner.learner import Learner
from rollwise.models.tokenizers import load_processor
from rollwise.models.vision import TUNED, Vision

ROWS = [
    {"prompt": "what?", "images": [seeing.noise(0)]},
    {"prompt": "what?", "images": [seeing.noise(1)]},
    {"prompt": "is <image> like <image>", "images": [seeing.noise(2, (40, 16)), seeing.noise(3)]},
    {"prompt": "no picture", "images": []},
]
GRAPH = {"method": "tree", "graph.schedule": [3, 2, 2], "max_tokens": 9}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda family: str(root / family) if (root / family).exists() else seeing.save_model(family, root / family)


@pytest.fixture
def updates(monkeypatch):
    seen, accumulate = [], Learner.accumulate
    monkeypatch.setattr(Learner, "accumulate", lambda self, terms: seen.append(terms) or accumulate(self, terms))
    return seen


def stock_logprobs(model, processor, segment, images):
    """From the row's own pictures and the processor, with nothing of rollwise's but the ids."""
    ids, inputs = torch.from_numpy(segment.sequence()).long()[None], {}
    if images:
        inputs = dict(processor.image_processor(images=[images], return_tensors="pt"))
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (ids[:, :-1] == model.config.image_token_id).int()
    logits = model(input_ids=ids[:, :-1], use_cache=False, **inputs).logits[0, segment.start - 1 :]
    return logits.log_softmax(-1).gather(1, ids[0, segment.start :, None])[:, 0]


def varied(completions, **_):
    return [sum(map(ord, text)) % 7 for text in completions]


def images_of(segment):
    images = segment.path()[0].images
    return [picture.source for picture in images.pictures] if images else []


@pytest.mark.parametrize(
    ("family", "engine"),
    [(family, engine) for family in TUNED for engine in ({}, {"flat": True}, {"batch_tokens": 20, "max_rows": 3})]
    + [("qwen2_vl", {})],
)
def test_logprobs_and_gradient_equal_the_stock_models(folder, tmp_path, monkeypatch, caplog, updates, family, engine):
    gradients = looping.watch_gradients(monkeypatch)
    looping.train(folder(family), tmp_path, varied, ROWS, steps=1, engine=engine, **GRAPH)
    assert ("takes the flat path" in caplog.text) == (family not in TUNED)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder(family), attn_implementation="eager")
    processor, (terms,) = load_processor(folder(family), False), updates
    assert {len(images_of(term.segment)) for term in terms if term.advantage} == {0, 1, 2}
    for term in terms:
        logprobs = stock_logprobs(model, processor, term.segment, images_of(term.segment))
        assert (logprobs - torch.from_numpy(term.segment.logprobs)).abs().max() < 1e-4
        (-term.advantage * term.weight * logprobs.sum()).backward()
    assert tiny.relative_error(gradients[0], tiny.gradient(model)) < 1e-4

    segment = next(term.segment for term in terms if len(images_of(term.segment)) == 1)
    other = stock_logprobs(model, processor, segment, [seeing.noise(9)])
    assert (other - torch.from_numpy(segment.logprobs)).abs().max() > 1e-2


def test_a_long_prompt_keeps_its_picture_in_every_micro_batch(folder, tmp_path, monkeypatch):
    gradients = looping.watch_gradients(monkeypatch)
    rows = [{"prompt": "what is it? " * 6, "images": [seeing.noise(0)]}]
    for budget in (1000, 10):
        engine = {"kernels": "fused", "batch_tokens": budget}
        looping.train(folder("idefics3"), tmp_path / str(budget), varied, rows, steps=1, prompts=1, engine=engine)
    assert tiny.relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("family", TUNED)
@pytest.mark.parametrize(("frozen", "encodings"), [(True, 4), (False, 4 * 2 * 2)])
def test_a_picture_is_encoded_once_and_a_frozen_tower_stays(folder, tmp_path, monkeypatch, family, frozen, encodings):
    seen, encode = [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda self, images: seen.extend(images.pictures) or encode(self, images))
    result = looping.train(folder(family), tmp_path, data=ROWS, steps=2, samples=24, vision={"frozen": frozen})
    assert len(seen) == encodings  # or else once to sample and once to learn, in each step
    before, after = (load_file(f"{path}/model.safetensors") for path in (folder(family), result.model))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved and any("vis" in name or "connector" in name for name in moved) != frozen


@pytest.mark.parametrize("family", TUNED)
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "eframe", "samples": 2, "rehearse.every": 1, "vision.frozen": True},
        {"method": "repo", "lora.rank": 2, "loss.kl": 0.1},
        GRAPH | {"replay.enabled": True, "lora.rank": 2, "vision.frozen": True, "vision.shrink_to": 300},
    ],
)
def test_methods_replay_resume_export_and_evaluate(folder, tmp_path, family, settings):
    held = [row | {"prompt": row["prompt"] + "?"} for row in ROWS]
    settings = settings | {"data": ROWS, "eval.data": held, "eval.samples": 4, "eval.temperature": 1}
    whole = looping.train(folder(family), tmp_path / "whole", steps=4, **settings)
    looping.train(folder(family), tmp_path / "halves", steps=2, **settings)
    resumed = looping.train(folder(family), tmp_path / "halves", steps=4, resume=True, **settings)
    assert torch.equal(looping.weights(whole.model), looping.weights(resumed.model))
    assert looping.steps(whole)[-1]["tokens/replayed"] > 0

    scored = evaluate(whole.folder, held, samples=4)
    assert scored["accuracy"] == whole.metrics[-1]["eval/accuracy"]
    if "lora.rank" in settings:
        assert main(["export", str(whole.folder), "--adapter", "--out", str(tmp_path / "adapter")]) == 0
        adapted = load_file(tmp_path / "adapter/adapter_model.safetensors")
        assert any("vis" in name for name in adapted) != ("vision.frozen" in settings)
        assert evaluate(tmp_path / "adapter", ROWS, looping.always, max_tokens=2)["problems"] == 4


def test_the_reference_sees_through_the_tower_without_its_adapter(folder, tmp_path):
    settings = {"data": ROWS[:2], "prompts": 2, "steps": 3, "lr": 1e-2, "lora.rank": 2, "loss.kl": 0.1}
    settings["lora.modules"] = ["fc1", "fc2"]  # only the tower has these
    assert looping.train(folder("idefics3"), tmp_path, varied, **settings).metrics[-1]["kl"] > 1e-5


def test_a_checkpoint_refers_to_pictures_and_notices_a_changed_one(folder, tmp_path):
    seeing.noise(0, (600, 600)).save(tmp_path / "a.png")
    data = looping.write_rows(tmp_path / "rows.jsonl", [{"prompt": "what?", "image": "a.png"}])
    settings = {"data": data, "method": "repo", "prompts": 1, "resume": True}
    result = looping.train(folder("idefics3"), tmp_path / "run", steps=2, **settings)
    assert (
        max(p.stat().st_size for p in result.folder.rglob("*") if p.is_file()) < (tmp_path / "a.png").stat().st_size / 2
    )
    seeing.noise(1, (600, 600)).save(tmp_path / "a.png")
    with pytest.raises(RollwiseError, match="the problems differ"):
        looping.train(folder("idefics3"), tmp_path / "run", steps=3, **settings)


@pytest.mark.parametrize("family", TUNED)
def test_prompt_lengths_count_the_pictures(folder, tmp_path, capsys, family):
    sizes = [(16, 24), (24, 16), (100, 30), (30, 100), (64, 64), (9, 9)]
    for index, size in enumerate(sizes):
        seeing.noise(index, size).save(tmp_path / f"{index}.png")
    data = looping.write_rows(tmp_path / "r.jsonl", [{"prompt": "x", "image": f"{i}.png"} for i in range(len(sizes))])
    main(["data", data, "--model", folder(family), "--json"])
    processor = load_processor(folder(family), False)
    for size, record in zip(sizes, map(json.loads, capsys.readouterr().out.splitlines()), strict=True):
        assert record["tokens"] == len(processor(text=[record["text"]], images=[[seeing.noise(0, size)]]).input_ids[0])


@pytest.mark.parametrize("family", TUNED)
def test_a_vision_model_trains_on_text_alone(folder, tmp_path, caplog, family):
    assert looping.train(folder(family), tmp_path, steps=1).metrics[-1]["updates/taken"] == 1
    assert "flat path" not in caplog.text


def test_what_cannot_be_seen_is_refused_before_the_model_loads(folder, model_folder, tmp_path):
    with pytest.raises(RollwiseError, match=r"row 1 has a picture, and .* reads only text"):
        looping.train(model_folder(), tmp_path / "run", data=ROWS)
    with pytest.raises(RollwiseError, match="Did you mean 'do_image_splitting'"):
        looping.train(folder("idefics3"), tmp_path / "run", data=ROWS, vision={"args": {"do_image_split": False}})
    with pytest.raises(RollwiseError, match="row 1: the model's processor refuses"):
        looping.train(
            folder("qwen2_5_vl"), tmp_path / "run", data=[{"prompt": "?", "image": seeing.noise(0, (900, 2))}]
        )
    assert not (tmp_path / "run").exists()
    assert looping.train(model_folder(), tmp_path / "run", data=ROWS, dataset={"pictures": "none"}).model.exists()
