"""Settings of the model, the sampler and the machine."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rollwise.settings import Place, Settings
from rollwise.settings.backslashes import with_line_breaks
from rollwise.settings.limits import AMOUNT, GROUP, PROCESSES, Limit
from rollwise.settings.marks import ByContent, Describes, Help, IdleWith, Needs, OnResume, ReadBy, Text

_DEVICE = r"^(auto|cpu|mps|cuda(:\d+)?)$"


class EngineSettings(Settings):
    """The device, precision, kernels and memory."""

    device: Annotated[str, OnResume.UNCOMPARED, Describes.MACHINE] = Field("auto", pattern=_DEVICE)
    """auto, cpu, mps, cuda or cuda:N."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of arithmetic. On CUDA auto is bfloat16, or else float16; on a CPU it allows 16-bit matmuls."""
    kernels: Annotated[
        Literal[
            "auto",
            "fused",
            "fused-int16",
            "fused-bfloat16",
            "fused-onednn",
            "native",
            "onednn",
            "triton",
            "captured",
            "paged",
            "torch",
        ],
        IdleWith("engine.flat"),
    ] = "auto"
    """What the model runs on. On a CPU auto measures them at the first start; on CUDA it is the best that passes."""
    cache_gb: Annotated[
        float | None, Limit(AMOUNT), IdleWith("engine.flat"), IdleWith("vllm.urls"), IdleWith("vllm.command")
    ] = Field(None, gt=0)
    """The sampler's cache, in GiB. By default a quarter of the memory, or most of what is free on CUDA."""
    max_rows: Annotated[int, IdleWith("vllm.urls"), IdleWith("vllm.command")] = Field(256, ge=1)
    """The most rows in a batch of the sampler. Answers that agree so far share one."""
    batch_tokens: Annotated[int | None, ReadBy.LEARNER] = Field(None, ge=1)
    """Tokens in one forward pass of the learner. It changes memory and speed, and the gradient only by rounding."""
    checkpointing: Annotated[Literal["auto", "always", "never"], ReadBy.LEARNER] = "auto"
    """Recompute activations in the backward pass; auto does so as far as a batch's size calls for it."""
    shard: Annotated[bool, ReadBy.LEARNER] = False
    """Under torchrun, split weights and optimiser over the ranks with FSDP2, instead of repeating them."""
    shard_size: Annotated[int | None, ReadBy.LEARNER, Needs("engine.shard")] = Field(None, ge=2)
    """Split them within each group of this many ranks, such as one machine's, and repeat them across the groups."""
    flat: bool = False
    """Run plain sequences through the stock model, sharing nothing."""
    largest_gap: float | None = Field(None, gt=0)
    """The mean difference in log-probs that the checks put down to rounding; by default, what was measured."""
    threads: Annotated[int | None, Limit(PROCESSES), OnResume.UNCOMPARED, Describes.MACHINE] = Field(None, ge=1)
    """CPU threads; by default PyTorch's choice."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


class LoraSettings(Settings):
    """Training an adapter in place of all weights."""

    rank: Annotated[int, Limit(GROUP), Help.COMMON] = Field(0, ge=0)
    """Train a LoRA adapter of this rank; 0 trains all weights."""
    alpha: float = Field(32, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    modules: list[str] | None = None
    """The names of the modules to adapt; by default all linear layers but the head."""
    tokens: list[Annotated[int, Field(ge=0)]] | None = None
    """Ids of tokens whose embedding and head rows are trained too; by default, under sft, those never learned."""
    four_bit: bool = False
    """Hold the frozen linear layers in four bits (NF4), as QLoRA does."""
    start: Annotated[Place | None, ByContent("the initial adapter's files")] = None
    """The folder of an adapter on this model to go on training, in place of a new one."""


class StopStrings(Settings):
    """Where an answer ends."""

    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Text.PROSE] = ()
    r"""A text that ends an answer; \n is a line break. Repeat it for several."""
    stop_tokens: Annotated[list[str], Text.PROSE] = Field([])
    """A token that ends an answer, besides the model's own; repeat it for several."""

    @field_validator("stop", mode="before")
    @classmethod
    def _as_typed(cls, given: Any) -> Any:
        texts = given if isinstance(given, list | tuple) else () if given is None else [given]
        return [with_line_breaks(text) if isinstance(text, str) else text for text in texts]


class SamplingSettings(StopStrings):
    """How answers are sampled, and where they end."""

    temperature: Annotated[float, Help.COMMON] = Field(1.0, gt=0)
    """The temperature of training samples."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Keep the likeliest tokens up to this mass. The learner then truncates in the same way."""
    top_k: int | None = Field(None, ge=2)
    """Keep this many of the likeliest tokens. The learner then truncates in the same way."""
    overlap_scoring: Annotated[bool, OnResume.FREE] = False
    """Score each finished group in a thread while others are sampled. A reward then sees one group a call."""
