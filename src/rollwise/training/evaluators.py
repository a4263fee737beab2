"""The first and the last model of a finished run, sampled as the run was: on vLLM if it was."""

from contextlib import AbstractContextManager

from rollwise.evaluation.evaluator import Evaluator, Weights, load_evaluator
from rollwise.rollout.settings import TaskSettings
from rollwise.runs.folder import RunFolder
from rollwise.training.job import Job


def initial_evaluator(job: Job, folder: RunFolder) -> AbstractContextManager[Evaluator]:
    config = job.config
    lora = config.lora if config.lora.start or _serves_adapters(job) else None
    return _load(job, folder, Weights(config.model, lora, fingerprint=_initial_fingerprint(folder)))


def final_evaluator(job: Job, folder: RunFolder) -> AbstractContextManager[Evaluator]:
    config = job.config
    if _serves_adapters(job) and (last := folder.checkpoints.latest()):
        return _load(job, folder, Weights.of_checkpoint(last, config.model, config.lora, _initial_fingerprint(folder)))
    return _load(job, folder, Weights(str(folder.model)))


def _serves_adapters(job: Job) -> bool:
    """Such servers need not take whole weights, and those that they have must stay for the next run."""
    return job.config.vllm.used and job.config.lora.rank > 0


def _initial_fingerprint(folder: RunFolder) -> str:
    return str(folder.record()["content"]["model"])


def _load(job: Job, folder: RunFolder, weights: Weights) -> AbstractContextManager[Evaluator]:
    settings = TaskSettings.part_of(job.config)
    stop_tokens = job.config.sampling.stop_tokens
    return load_evaluator(weights, settings, stop_tokens, job.pictures, job.failure_share, folder.path)
