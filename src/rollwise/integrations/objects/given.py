"""Taking the objects out of what `Trainer` was given, and refusing those that saving would change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import GenerationMixin, PreTrainedTokenizerBase, ProcessorMixin

from rollwise.config.config import Config
from rollwise.errors import RollwiseError
from rollwise.integrations.objects.adapters import is_adapted, lora_of_config, lora_of_model, stock_of
from rollwise.models.sources import load_config

_LIBRARIES = ("accelerate", "peft", "transformers", "trl")  # their hooks place, cast or record, and train the same
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_WEIGHT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass(frozen=True)
class Objects:
    model: Any = None
    """A transformers model or a `PeftModel`."""
    tokenizer: Any = None
    """Or a processor."""


def take_objects(
    given: Mapping[str, Any], tokenizer: Any, recipe: Mapping[str, Any] | None
) -> tuple[Config, Objects | None]:
    """Until the objects are saved, the configuration names a loaded model by where it came from."""
    settings = dict(given)
    model = settings["model"] if hasattr(settings.get("model"), "save_pretrained") else None
    peft_config = settings.pop("lora") if hasattr(settings.get("lora"), "peft_type") else None
    if not isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin | None):
        raise RollwiseError(f"tokenizer should be a loaded tokenizer or processor, not {tokenizer!r:.60}.")
    if model is not None:
        _check(model, has_tokenizer=tokenizer is not None)
        settings["model"] = model.name_or_path or type(model).__name__
    config = Config.build(settings, recipe)
    if is_adapted(model):
        if peft_config or config.lora.model_dump(exclude_defaults=True):
            raise RollwiseError("The model is a PeftModel, whose adapter is trained. Leave out `lora`.")
        config = Config.build(settings | {"lora": lora_of_model(model)}, recipe)
    elif peft_config:
        trust = config.engine.trust_remote_code
        shape = load_config(config.model, trust) if model is None else model.config
        config = Config.build(settings | {"lora": lora_of_config(peft_config, shape, trust)}, recipe)
    return config, None if model is None and tokenizer is None else Objects(model, tokenizer)


def _check(model: Any, has_tokenizer: bool) -> None:
    stock = stock_of(model)
    kind = type(stock)
    is_stock = kind.__module__.startswith(("transformers.", "transformers_modules."))
    if not is_stock or not issubclass(kind, GenerationMixin):
        raise RollwiseError(
            f"model is a {kind.__name__}. rollwise loads the weights anew into a language model of transformers, "
            "so give one of those, such as AutoModelForCausalLM makes."
        )
    if getattr(stock, "is_quantized", False) or any(weight.is_meta for weight in stock.parameters()):
        raise RollwiseError("model is quantised or offloaded, so its weights cannot be saved whole. Give its name.")
    if stock is model and any("lora_" in name for name, _ in model.named_parameters()):
        raise RollwiseError("model has an adapter inside. Give the PeftModel around it, or merge the adapter.")
    if changed := next(_own_code(model), None):
        raise RollwiseError(
            f"model has {changed}. rollwise trains a copy, which would lack it. Remove it; "
            "to freeze a weight, use requires_grad_(False)."
        )
    if not has_tokenizer and not stock.name_or_path:
        raise RollwiseError("model was not loaded from a folder or the Hub, so it has no tokenizer. Give `tokenizer`.")


def _own_code(model: Any) -> Iterator[str]:
    """In words, the hooks and replaced methods that the user has attached."""
    for owners, kinds in ((model.named_modules(), _MODULE_HOOKS), (model.named_parameters(), _WEIGHT_HOOKS)):
        for name, owner in owners:
            hooks = [hook for kind in kinds for hook in (getattr(owner, kind) or {}).values()]
            if not all(map(_is_from_library, hooks)):
                yield f"a hook on {name or 'itself'}"
    for name, module in model.named_modules():
        forward = vars(module).get("forward")
        is_restored = getattr(forward, "__func__", None) is type(module).forward
        if forward and not (is_restored or _is_from_library(forward)):
            yield f"another forward method on {name or 'itself'}"


def _is_from_library(function: Any) -> bool:
    """By where its code was written, since `functools.wraps` copies the name of a module."""
    function = getattr(function, "func", function)  # of a partial
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return module.partition(".")[0] in _LIBRARIES
