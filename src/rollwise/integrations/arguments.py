"""A run's settings and metrics under the names that a callback knows from transformers and TRL."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import IntervalStrategy

from rollwise.training.job import Job


class Arguments(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"rollwise has no counterpart of args.{name}. A callback can read {', '.join(vars(self))}."
        )


def arguments_of(job: Job, folder: Path) -> Arguments:
    config = job.config
    return Arguments(
        output_dir=str(folder),
        run_name=folder.name,
        seed=config.seed,
        learning_rate=config.learning_rate,
        max_steps=config.steps or -1,
        num_generations=config.samples,
        max_completion_length=config.max_tokens,
        temperature=config.sampling.temperature,
        beta=config.loss.kl,
        logging_steps=1,
        eval_strategy=IntervalStrategy.STEPS if job.held_out else IntervalStrategy.NO,
        eval_steps=config.eval.every,
        save_steps=config.checkpoint_every,
        metric_for_best_model="eval_accuracy" if job.held_out else None,
        greater_is_better=True,
        load_best_model_at_end=False,
        process_index=0,
        local_process_index=0,
        should_save=True,
    )


def logs_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """A line of `metrics.jsonl`, with `eval_` for `eval/`."""
    return {key.replace("/", "_", 1) if key.startswith("eval/") else key: value for key, value in row.items()}
