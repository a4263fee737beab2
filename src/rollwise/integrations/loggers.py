"""Optional copies of the metrics, in TensorBoard, Weights & Biases, MLflow or Trackio."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rollwise.errors import RollwiseError, import_extra
from rollwise.settings.secrets import HIDDEN, with_addresses_hidden
from rollwise.training.open_run import Logger


@contextmanager
def loggers(names: Sequence[str], folder: Path, record: Mapping[str, Any], step: int) -> Iterator[list[Logger]]:
    """`step` is where the run goes on from."""
    kinds = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow, "trackio": _trackio}
    with ExitStack() as stack:
        yield [stack.enter_context(kinds[name](folder, record, step)) for name in dict.fromkeys(names)]


@contextmanager
def _tensorboard(folder: Path, record: Mapping[str, Any], step: int) -> Iterator[Logger]:
    from torch.utils.tensorboard import SummaryWriter

    def write(row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            if name != "step":
                writer.add_scalar(name, value, row["step"])

    with SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0) as writer:
        yield write


@contextmanager
def _wandb(folder: Path, record: Mapping[str, Any], step: int) -> Iterator[Logger]:
    wandb = import_extra("wandb", "wandb")
    # Its metadata holds the command line.
    settings = {"x_disable_meta": True} if HIDDEN in str(record["config"]) else None
    run = wandb.init(
        id=record["id"], name=folder.name, dir=folder, config=record["config"], resume="allow", settings=settings
    )
    with run:
        run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
        yield lambda row: run.log(dict(row))


@contextmanager
def _mlflow(folder: Path, record: Mapping[str, Any], step: int) -> Iterator[Logger]:
    """It writes in the background, so that a server that is away neither slows the run nor ends it."""
    mlflow = import_extra("mlflow", "mlflow")

    def write(row: Mapping[str, Any]) -> None:
        metrics = {re.sub(r"[^\w/. -]", "_", name): value for name, value in row.items() if name != "step"}
        mlflow.log_metrics(metrics, row["step"], synchronous=False, run_id=run.info.run_id)

    try:
        earlier = mlflow.search_runs(filter_string=f"tags.rollwise_id = '{record['id']}'", output_format="list")
        run = mlflow.start_run(
            earlier[0].info.run_id if earlier else None,
            run_name=folder.name,
            nested=True,  # in one that the user has started
            tags={"rollwise_id": record["id"]},
        )
    except mlflow.MlflowException as error:
        raise RollwiseError(f"Cannot start a run in MLflow: {with_addresses_hidden(str(error))}") from None
    with run:
        if not earlier:  # a parameter can never change
            mlflow.log_params(record["config"])
        try:
            yield write
        finally:
            mlflow.flush_async_logging()


@contextmanager
def _trackio(folder: Path, record: Mapping[str, Any], step: int) -> Iterator[Logger]:
    trackio = import_extra("trackio", "trackio")
    project = os.environ.get("TRACKIO_PROJECT", "rollwise")
    run = trackio.init(project, f"{folder.name}-{record['id']}", config=record["config"], resume="allow", embed=False)
    try:
        yield lambda row: run.log({name: value for name, value in row.items() if name != "step"}, row["step"])
    finally:
        trackio.finish()
