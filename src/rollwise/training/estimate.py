"""An estimate of a run's peak memory, from the model's shape alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModel

from rollwise.backends.cpu.memory import ACTIVATION_SHARE, rounded_copy_bytes, will_fuse
from rollwise.backends.memory import (
    activation_bytes,
    batch_tokens,
    cache_bytes,
    cached_bytes,
    copied_key_bytes,
    extent,
    kept_bytes,
    room_for_keys,
    state_slots,
)
from rollwise.config.config import Config
from rollwise.distributed.process_group import ranks_in_shard
from rollwise.errors import RollwiseError
from rollwise.models.head import CHUNK_LOGITS
from rollwise.models.loading import outline
from rollwise.models.memory import GIB, Machine, card_dtype
from rollwise.models.sources import load_config
from rollwise.training.footprint import footprint
from rollwise.training.job import Job

_RUNTIME = 0.6 * GIB
_ANSWER = 1000  # bytes in which a step keeps an answer
_TOKEN = 8  # and a token with its log-prob


@dataclass(frozen=True)
class Estimate:
    """In bytes. Sampling, learning, and loading or saving take turns, so only the largest counts."""

    resident: float
    sampling: float
    learning: float
    cache_lacks: float = 0
    """What one answer of full length with its prompt needs beyond the sampler's cache."""
    loading_or_saving: float = 0

    @property
    def peak(self) -> float:
        return self.resident + max(self.sampling, self.learning, self.loading_or_saving)

    def beside_server(self, sleeps: bool) -> float:
        """What a vLLM server on the same GPU must leave free."""
        return self.resident if sleeps else self.peak

    def misfit(self, total: float) -> str | None:
        """Why the run will not fit this much memory, and what to do."""
        if self.peak > total:
            return (
                f"The run will not fit: it needs about {self.peak / GIB:,.1f} of {total / GIB:,.1f} GiB. "
                "Try --lora.rank 16, with --lora.four-bit if need be, or --optim.state offloaded; "
                "or lower --engine.batch-tokens, --engine.cache-gb or the size of a step."
            )
        if self.cache_lacks > 0:
            return (
                f"The run will not fit: the sampler's cache lacks {self.cache_lacks / GIB:.2g} GiB for one answer "
                "of full length. Raise --engine.cache-gb, or lower --max-tokens."
            )
        return None


def estimate_memory(job: Job, machine: Machine, ranks: int = 1) -> Estimate:
    model = outline(job.model_config, job.pictures != "none", job.config.engine.trust_remote_code)
    teacher = job.teacher.num_parameters() * machine.dtype.itemsize if job.teacher else 0  # whole, on every rank
    others = teacher + _other_models(job.config, machine)
    return estimate(job.config, model, job.task.longest_prompt, machine, ranks, others)


def other_precision(job: Job, machine: Machine, ranks: int) -> str | None:
    """For a card that is known only by its size: which precision was assumed, and the figure for the other."""
    if job.config.engine.dtype != "auto":
        return None
    is_new = machine.dtype == torch.bfloat16
    dtype = card_dtype(not is_new, job.model_config)
    other = estimate_memory(job, replace(machine, dtype=dtype), ranks)
    figure = f"{other.peak / GIB:.1f} GiB: see --engine.dtype {str(dtype).removeprefix('torch.')}"
    if is_new:
        return f"That is for a card with bfloat16. One from before Ampere takes {figure}."
    return f"That is for a card without bfloat16, such as a T4. A newer one takes {figure}."


def estimate(config: Config, model: Any, prompt: int, machine: Machine, ranks: int, others: float = 0) -> Estimate:
    """For rank 0, if every answer reaches the length limit and has a gradient. A tower's activations are left out.

    `model` is an outline, and `others` are the bytes of any other models.
    """
    shards = ranks_in_shard(config.engine, ranks)
    own = footprint(config, model, machine, shards)
    held = own.weights + own.moments
    is_fused = will_fuse(config.engine, config.lora, model, machine)
    resident = _RUNTIME + others + held + (rounded_copy_bytes(config.engine, model) if is_fused else 0)

    answers = config.most_answers
    length = config.max_tokens + config.observed_tokens
    path = prompt + length
    tokens = max(path, config.problems_per_step * (prompt + answers * length) // ranks)
    if machine.kind != "cuda":
        resident += config.problems_per_step * answers * (_ANSWER + _TOKEN * length)
    learning = own.gradients + own.passing + _activations(config, model, path, tokens, machine, shards)
    once = max(own.loading - held, own.saving + learning - own.passing)  # a CPU's allocators keep the learner's pages
    if config.vllm.used:
        return Estimate(resident, 0, learning, 0, once)
    room = cache_bytes(config.engine, machine, resident)
    per_token, per_row = cached_bytes(model, machine.dtype)
    slots = state_slots(config.engine, room, per_row)
    lacking = 0 if config.engine.flat else path * per_token - room_for_keys(room, slots * per_row)
    has_turns = config.observed_tokens or config.graph.enabled  # each keeps its state while there is room
    states = slots if has_turns else min(config.problems_per_step * (answers + 1), slots)
    used = tokens * per_token + states * per_row
    cache = min(used, room) if machine.kind == "cpu" else room  # a GPU's pages are all taken at once
    return Estimate(resident, cache, learning, lacking, once)


def _other_models(config: Config, machine: Machine) -> float:
    """GraphPO's embedder, which loads as it is stored, and its summariser."""
    graph = config.graph
    total = 0
    if graph.enabled and graph.state in ("path", "summary"):
        with suppress(RollwiseError):  # one that transformers does not know is a mere table of vectors
            shape = load_config(graph.embedder, config.engine.trust_remote_code)
            with torch.device("meta"):
                embedder = AutoModel.from_config(shape, trust_remote_code=config.engine.trust_remote_code)
            total += sum(weight.nbytes for weight in embedder.parameters())
    if graph.enabled and graph.state == "summary" and graph.summariser:
        shape = load_config(graph.summariser, config.engine.trust_remote_code)
        total += outline(shape, False, config.engine.trust_remote_code).num_parameters() * machine.dtype.itemsize
    return total


def _activations(config: Config, model: Any, path: int, tokens: int, machine: Machine, shards: int) -> float:
    text = model.config.get_text_config()
    head = model.get_output_embeddings()
    budget = batch_tokens(config.engine, model.config, machine)
    uncast = hasattr(text, "num_experts_per_tok") and shards == 1 and not config.lora.rank  # autocast skips experts
    layer = activation_bytes(model.config, torch.float32 if uncast else machine.dtype)
    is_lean = (
        will_fuse(config.engine, config.lora, model, machine) and not config.lora.rank
    )  # an adapter keeps its layer's inputs too
    layer = int(layer * ACTIVATION_SHARE) if is_lean else layer
    if machine.kind == "cuda" and machine.dtype != torch.bfloat16:  # there is no FlashAttention
        layer += copied_key_bytes(model.config, machine.dtype, path)
    batch = max(min(budget, tokens), path)
    kept = batch * kept_bytes(model.config, layer, extent(config.engine, machine.kind, batch, budget))
    masks = batch * path * machine.dtype.itemsize / 2
    logits = 3 * min(CHUNK_LOGITS[machine.kind], batch * head.out_features)
    has_gradient = _may_train_rows(config) if config.lora.rank else not is_lean
    head_gradient = head.weight.numel() if has_gradient else 0
    return float(kept + masks + 4 * (logits + head_gradient))


def _may_train_rows(config: Config) -> bool:
    """Their gradient is taken from that of the whole head."""
    return config.supervised if config.lora.tokens is None else bool(config.lora.tokens)
