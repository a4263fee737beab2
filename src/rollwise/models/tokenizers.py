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
    ProcessorMixin,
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


def load_readers(name: str, pictures: bool, trust_remote_code: bool) -> tuple[Any, Any]:
    """The tokenizer, with a vision model's template; and its processor, which only pictures need."""
    tokenizer = load_tokenizer(name, trust_remote_code)
    if not sees(load_config(name, trust_remote_code), pictures):
        return tokenizer, None
    with explained(name):
        settings, _ = ProcessorMixin.get_processor_dict(_processor_source(name))
    tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
    return tokenizer, load_processor(name, trust_remote_code) if pictures else None


def sees(config: Any, pictures: bool) -> bool:
    """Whether it loads as a vision model. Without pictures, one that can do without its tower does."""
    kind = type(config)
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (pictures or kind not in MODEL_FOR_CAUSAL_LM_MAPPING)


def model_class(config: Any, pictures: bool) -> Any:
    return AutoModelForImageTextToText if sees(config, pictures) else AutoModelForCausalLM


def loads_in_two_ways(config: Any) -> bool:
    """With its tower, and as a language model of another class."""
    kind = type(config)
    is_both = kind in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_both and MODEL_FOR_CAUSAL_LM_MAPPING[kind] is not MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]


def load_processor(name: str, trust_remote_code: bool) -> Any:
    """Without its video half, which alone would need torchvision."""
    import_extra("PIL", "vision")
    with explained(name):
        whole: Any = PROCESSOR_MAPPING[type(load_config(name, trust_remote_code))]
        parts = [part for part in whole.get_attributes() if part != "video_processor"]
        stills: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
        return stills.from_pretrained(_processor_source(name), trust_remote_code=trust_remote_code)


def _processor_source(name: str) -> str:
    name = model_in(name)
    return name if any(Path(name).glob("*processor_config.json")) else base_of(name)
