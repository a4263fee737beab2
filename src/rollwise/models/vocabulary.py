"""The two layers with a row for each token, the embedding and the head, which may be tied or under an adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from rollwise.errors import RollwiseError


def unwrapped(layer: Any) -> Any:
    """The stock layer inside any of peft's."""
    while (inner := getattr(layer, "original_module", None) or getattr(layer, "base_layer", None)) is not None:
        layer = inner
    return layer


def vocabulary_size(model: Any) -> int:
    return int(unwrapped(model.get_input_embeddings()).num_embeddings)


def check_known(model: Any, tokenizer: Any, token: int) -> None:
    if token >= vocabulary_size(model):
        raise RollwiseError(
            f"The tokenizer has {tokenizer.convert_ids_to_tokens(token)}, and the model has no embedding for it. "
            "After adding tokens, call resize_token_embeddings(len(tokenizer)), and save or give that model."
        )


def layer_names(model: Any) -> tuple[str, str]:
    """Of the embedding and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def head_weight(head: Any) -> Tensor:
    """The matrix that the head multiplies by, with a gradient for whatever is trained of it."""
    weight: Tensor = head.weight  # with trained rows in their places
    if hasattr(head, "lora_A") and not head.disable_adapters:
        (name,) = head.active_adapters
        weight = weight + head.lora_B[name].weight @ head.lora_A[name].weight * head.scaling[name]
    return weight


def is_tied(model: Any) -> bool:
    return unwrapped(model.get_output_embeddings()).weight is unwrapped(model.get_input_embeddings()).weight


def untie(model: Any) -> None:
    head = unwrapped(model.get_output_embeddings())
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    _record_tie(model, tied=False)


def merged(adapter: Any) -> Any:
    """The stock model with this peft model's adapter merged, in place.

    An adapter on one of two tied layers leaves the other as it was, so they can stay tied only if they end up equal.
    """
    model = adapter.get_base_model()
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if not is_tied(model) or all(layer is unwrapped(layer) for layer in layers):
        return adapter.merge_and_unload()
    untie(model)
    model = adapter.merge_and_unload()
    head = model.get_output_embeddings()
    if torch.equal(head.weight, model.get_input_embeddings().weight):
        head.weight = model.get_input_embeddings().weight
        _record_tie(model, tied=True)
    return model


def _record_tie(model: Any, tied: bool) -> None:
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = tied
