"""How a model reads: its tokenizer, and the processor of its pictures."""

from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PROCESSOR_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from rollwise.errors import RollwiseError, import_extra
from rollwise.models.sources import base_of, explained, load_config, model_in


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    name = model_in(name)
    source = name if (Path(name) / "tokenizer_config.json").exists() else base_of(name)
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    if not tokenizer.encode("1 + 1", add_special_tokens=False):  # without its files, some come out empty
        raise RollwiseError(f"The tokenizer of {source} has no vocabulary. Copy the model's tokenizer files there.")
    return tokenizer


def sees(config: Any, pictures: bool) -> bool:
    """Whether it loads as a vision model. Without pictures, one that can do without its tower does."""
    kind = type(config)
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (pictures or kind not in MODEL_FOR_CAUSAL_LM_MAPPING)


def model_class(config: Any, pictures: bool) -> Any:
    return AutoModelForImageTextToText if sees(config, pictures) else AutoModelForCausalLM


def load_processor(name: str, trust_remote_code: bool) -> Any:
    """Without its video half, which alone would need torchvision."""
    import_extra("PIL", "vision")
    name = model_in(name)
    source = name if (Path(name) / "processor_config.json").exists() else base_of(name)
    with explained(name):
        whole: Any = PROCESSOR_MAPPING[type(load_config(name, trust_remote_code))]
        parts = [part for part in whole.get_attributes() if part != "video_processor"]
        stills: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
        return stills.from_pretrained(source, trust_remote_code=trust_remote_code)
