"""MLflow and Trackio, on their own local storage. A resumed run goes on in the same run of theirs."""

import pytest
from looping import steps, train


def train_in_two_goes(model, out, logger):
    settings = {"log.to": [logger], "resume": True, "eval": {"holdout": 3, "samples": 2, "temperature": 1}}
    train(model, out, steps=1, **settings)
    return train(model, out, steps=3, **settings)


@pytest.mark.usefixtures("loopback_only", "no_report")
def test_metrics_reach_mlflow(model_folder, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    result = train_in_two_goes(model_folder(), tmp_path / "first", "mlflow")
    (run,) = mlflow.search_runs(output_format="list")
    assert (run.info.run_name, run.info.status, run.data.params["samples"]) == ("first", "FINISHED", "4")
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "reward")
    assert sorted((each.step, each.value) for each in history) == [(r["step"], r["reward"]) for r in steps(result)]
    assert run.data.metrics["eval/pass_2"] == result.metrics[-1]["eval/pass@2"]


@pytest.mark.usefixtures("loopback_only", "no_report")
def test_metrics_reach_trackio(model_folder, tmp_path, monkeypatch):
    from trackio.sqlite_storage import SQLiteStorage

    for module in ("trackio", "trackio.utils", "trackio.sqlite_storage"):  # it reads its variable on import
        monkeypatch.setattr(f"{module}.TRACKIO_DIR", tmp_path / "trackio")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TRACKIO_PROJECT", "sums")
    result = train_in_two_goes(model_folder(), tmp_path / "first", "trackio")
    (name,) = SQLiteStorage.get_runs("sums")
    logs = SQLiteStorage.get_logs("sums", name)
    assert [{key: value for key, value in row.items() if key != "timestamp"} for row in logs] == result.metrics
    assert name.startswith("first-") and SQLiteStorage.get_run_config("sums", name)["samples"] == 4
