"""What the fused decoder does to a run's memory, as far as that is known before the model loads."""

from typing import Any

import torch

from rollwise.backends.cpu.fused.decoder import FAMILIES
from rollwise.backends.cpu.fused.matmuls import MATMULS
from rollwise.models.memory import Machine
from rollwise.models.settings import EngineSettings, LoraSettings

ACTIVATION_SHARE = 0.6  # of the stock model's activations, which it keeps


def will_fuse(engine: EngineSettings, lora: LoraSettings, outline: Any, machine: Machine) -> bool:
    is_plain = machine.kind == "cpu" and machine.dtype == torch.float32 and not (engine.flat or engine.shard)
    is_wanted = engine.kernels in ("auto", *MATMULS) and not (lora.rank and lora.four_bit)
    return is_plain and is_wanted and outline.config.get_text_config().model_type in FAMILIES


def rounded_copy_bytes(engine: EngineSettings, outline: Any) -> int:
    """Of the linear layers, for matmuls in 16 bits."""
    rounds = engine.dtype == "auto" if engine.kernels == "auto" else MATMULS[engine.kernels].converts
    if not rounds:
        return 0
    layers = [*outline.get_decoder().modules(), outline.get_output_embeddings()]
    return 2 * sum(layer.weight.numel() for layer in layers if isinstance(layer, torch.nn.Linear))
