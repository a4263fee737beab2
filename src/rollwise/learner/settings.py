"""Settings of the loss and the optimiser."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollwise.data.settings import ChatSettings, VisionSettings
from rollwise.inference.vllm.settings import VllmSettings
from rollwise.models.settings import EngineSettings, LoraSettings, SamplingSettings
from rollwise.settings import Settings
from rollwise.settings.limits import PROCESSES, Limit
from rollwise.settings.marks import Help, IdleWith, OnResume

Beta = Annotated[float, Field(ge=0, lt=1)]


class LossSettings(Settings):
    """The importance ratio, its clipping and the KL term."""

    ratio: Literal["token", "sequence", "product"] = "token"
    """The importance ratio is each token's own; or over its whole answer, the geometric mean or the product."""
    clip_low: Annotated[float, IdleWith("method", "sft", "cispo")] = Field(0.2, gt=0, le=1)
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: Annotated[float, IdleWith("method", "sft")] = Field(0.2, gt=0)
    """The ratio is clipped above at 1 + clip_high."""
    dual_clip: Annotated[float | None, IdleWith("method", "sft", "cispo")] = Field(None, gt=1)
    """Caps the ratio where the advantage is negative."""
    kl: Annotated[float, Help.COMMON] = Field(0, ge=0)
    """The weight of the KL divergence from the initial model."""
    router_aux: Annotated[Annotated[float, Field(ge=0)] | Literal["model"] | None, OnResume.NOTED] = None
    """The weight of experts' load-balancing loss, or `model` for the model's own; by default that, if it asks."""
    mismatch_cap: float = Field(2, ge=1)
    """Caps the token weight that corrects for a sampler in lower precision."""


class OptimSettings(Settings):
    """The optimiser and the learning rate's schedule."""

    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up. Without `lr`, the default is linear."""
    warmup: float = Field(0, ge=0, lt=1)
    """The share of the run over which the learning rate rises."""
    warmup_steps: int = Field(0, ge=0)
    """Or the number of steps over which it rises."""
    mini_batches: int = Field(1, ge=1)
    """Optimiser steps in one pass over a rollout."""
    passes: Annotated[int, Limit(PROCESSES)] = Field(1, ge=1)
    """Passes over each rollout."""
    norm_boost: float = Field(1, gt=0)
    """Multiplies the learning rate of the last norm's weights, which set how sharp the policy is."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: float = Field(0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float | None = Field(1, gt=0)
    """The gradient is scaled down to this norm."""
    state: Literal["float32", "8bit", "offloaded"] = "float32"
    """How AdamW's moments are kept: in float32 beside the weights, in 8 bits, or in float32 in the host's memory."""

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup and self.warmup_steps:
            raise ValueError("give either optim.warmup or optim.warmup_steps, not both.")
        return self


class WorkerSettings(Settings):
    """What a process that holds the model reads."""

    model: str
    seed: int
    engine: EngineSettings
    lora: LoraSettings
    sampling: SamplingSettings
    chat: ChatSettings
    vision: VisionSettings
    loss: LossSettings
    optim: OptimSettings
    vllm: VllmSettings
