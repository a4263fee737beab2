"""An estimate of a run's peak memory, from the model's shape alone."""

from dataclasses import dataclass

import torch

from rollwise.policy.head import CHUNK_LOGITS
from rollwise.policy.loading import model_class
from rollwise.policy.memory import GIB, activation_bytes, batch_tokens, cache_bytes, choose_device, choose_dtype
from rollwise.training.job import Job

_RUNTIME = 0.5 * GIB


@dataclass(frozen=True)
class Estimate:
    """In bytes. Sampling and learning take turns, so only the larger counts."""

    resident: float
    sampling: float
    learning: float

    @property
    def peak(self) -> float:
        return self.resident + max(self.sampling, self.learning)


def estimate_memory(job: Job, ranks: int = 1) -> Estimate:
    """For one rank, if every answer reaches the length limit and has a gradient. A tower's activations are left out."""
    config, text = job.config, job.model_config.get_text_config()
    device = choose_device(config.engine)
    dtype = choose_dtype(config.engine, device)
    kind = model_class(job.model_config, job.pictures != "none")
    with torch.device("meta"):
        model = kind.from_config(job.model_config, trust_remote_code=config.engine.trust_remote_code)
    count, head = model.num_parameters(), model.get_output_embeddings()
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    adapter = config.lora.rank * sum(m.in_features + m.out_features for m in linears if m is not head)
    trained = 4 * (adapter or count)
    frozen = count * dtype.itemsize if adapter else trained * bool(config.loss.kl)
    gathered = 0
    if config.engine.shard and ranks > 1:
        outside = 4 * sum(w.numel() for w in {head.weight, model.get_input_embeddings().weight})
        gathered = (
            2 * outside + 3 * (trained - outside) // text.num_hidden_layers
        )  # with gradients; a layer is prefetched
        frozen, trained = count * dtype.itemsize * (1 + bool(config.loss.kl)), trained // ranks
    resident = _RUNTIME + frozen + 3 * trained  # with AdamW's two moments

    answers = config.samples + config.explore.enabled * (config.explore.samples or 4 * config.samples)
    length = config.max_tokens + config.observed_tokens
    path, tokens = job.task.longest_prompt + length, config.prompts * (job.task.longest_prompt + answers * length)
    tokens = max(path, tokens // ranks)
    heads = getattr(text, "num_attention_heads", 1)
    width = (getattr(text, "head_dim", None) or text.hidden_size // heads) * getattr(text, "num_key_value_heads", heads)
    cache = min(tokens * text.num_hidden_layers * 2 * width * dtype.itemsize, cache_bytes(config.engine, device))
    cast = dtype != torch.float32 and not (adapter or gathered)
    copies = cast * sum(m.weight.numel() for m in linears) * dtype.itemsize

    budget, layer = (batch_tokens(config.engine, job.model_config, device), activation_bytes(job.model_config, dtype))
    batch = max(min(budget, tokens), path)
    recomputed = config.engine.checkpointing == "always" or (config.engine.checkpointing == "auto" and path > budget)
    per_token = (
        2 * layer + text.num_hidden_layers * text.hidden_size * 4 if recomputed else layer * text.num_hidden_layers
    )
    masks = batch * path * dtype.itemsize / 2
    logits = 4 * (3 * min(CHUNK_LOGITS[device.type], batch * head.out_features) + head.weight.numel() * (not adapter))
    return Estimate(
        resident, 0 if config.vllm.used else copies + cache, trained + gathered + batch * per_token + masks + logits
    )
