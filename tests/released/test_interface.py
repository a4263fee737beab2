"""The first example in Python, with the arguments and results that the docs name."""

import looping

import rollwise


def test_the_python_interface_has_its_arguments_and_results(model_folder, tmp_path):
    assert {"RollwiseError", "Trainer", "evaluate"} <= set(rollwise.__all__)
    named = {"data": looping.ROWS, "reward": looping.starts_in_hex, "max_tokens": 4}
    result = rollwise.Trainer(model=model_folder(), method="grpo", recipe=None, out=tmp_path, steps=1, **named).train()
    assert (result.folder, result.model, result.metrics[0]["step"]) == (tmp_path, tmp_path / "model", 1)
    summary = rollwise.evaluate(model=result.model, samples=2, **named)
    keys = "accuracy low high problems pass@1 pass@2 mean_length truncated verifier_failures unscored"
    assert set(keys.split()) <= set(summary)
