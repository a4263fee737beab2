"""From a checkpoint to a model folder or an adapter, checked by loading it again."""

import logging
from pathlib import Path

import numpy as np
import torch

from rollwise.backends.base import Policy
from rollwise.config.config import Config
from rollwise.errors import RollwiseError
from rollwise.evaluation.evaluator import Weights
from rollwise.evaluation.origin import write_origin
from rollwise.inference.startup import load_policy
from rollwise.learner.checkpoints import Checkpoint, Checkpoints
from rollwise.models.saving import save_model
from rollwise.models.settings import EngineSettings
from rollwise.runs.folder import record_in
from rollwise.storage.files import atomically

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3


def export(
    source: Path, out: Path, *, adapter: bool, best: bool, base: str | None, trust_remote_code: bool
) -> tuple[Checkpoint, float]:
    """Returns the checkpoint, and the largest difference between its log-probs and the export's."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise RollwiseError(f"{out} exists, and an export overwrites nothing. Choose another --out.")
    checkpoint = _find(source, best)
    record = record_in(checkpoint)
    config = Config.read(record["config"])
    if adapter and not config.lora.rank:
        raise RollwiseError("This run trained all weights, so it has no adapter. Leave out --adapter.")
    lora = config.lora
    chat = config.chat.model_copy(update={"template": record["template"] or "none"})
    if adapter and lora.four_bit:
        log.warning("This adapter learned on weights in four bits (NF4). On the original ones it answers differently.")
        lora = lora.model_copy(update={"four_bit": False})

    engine = EngineSettings(device="cpu", dtype="float32", flat=True, trust_remote_code=trust_remote_code)
    name = str(Path(base).resolve()) if base and Path(base).exists() else base or config.model
    pictures = record["pictures"]
    weights = Weights.of_checkpoint(checkpoint, name, lora, record["content"]["model"])
    try:
        policy = weights.load(engine, chat, config.sampling.stop_tokens, pictures)
    except RollwiseError as error:
        raise RollwiseError(f"{error} If the run's initial model has moved, name it with --model.") from error
    expected = _logprobs(policy)

    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomically(out.resolve()) as partial:
        save_model(policy, partial, record["template"] or policy.tokenizer.chat_template, merge=not adapter)
        write_origin(partial, record, checkpoint.state["progress"]["step"])
        del policy
        gap = float((_logprobs(load_policy(str(partial), engine, pictures=pictures)) - expected).abs().max())
        if not gap <= _TOLERANCE:
            raise RollwiseError(f"Loaded again, the export's log-probs are off by {gap:.2g}, so it was not kept.")
    return checkpoint, gap


def _find(source: Path, best: bool) -> Checkpoint:
    if (source / "state.json").exists():
        if best:
            raise RollwiseError(f"--best chooses among a run's checkpoints, and {source} is a single one.")
        return Checkpoint.open(source)
    checkpoints = Checkpoints(source / "checkpoints")
    if (latest := checkpoints.latest()) is None:
        raise RollwiseError(f"{source} is neither a checkpoint nor a run folder that has one.")
    if not best:
        return latest
    if (step := latest.state["progress"]["best_step"]) is None:
        raise RollwiseError("This run has no evaluation after its start, so no checkpoint is the best.")
    return Checkpoint.open(checkpoints.path(step))


@torch.no_grad()
def _logprobs(policy: Policy) -> torch.Tensor:
    tokens = np.random.default_rng(0).integers(policy.vocabulary, size=32)
    logprobs = policy.flat_logits(torch.from_numpy(tokens), 32).log_softmax(-1)
    return logprobs.clamp(min=-20)  # rounding is large far below that, and of no consequence
