"""Adding a LoRA adapter to a model."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch

from rollwise.errors import RollwiseError, import_extra, suggest
from rollwise.models.lora_start import start_config, start_from
from rollwise.models.settings import LoraSettings
from rollwise.models.token_rows import Rows, rows_of, tokens_in
from rollwise.models.vocabulary import layer_names

_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # in which peft refuses `out_proj`


def add_adapter(
    model: Any, lora: LoraSettings, seed: int, frozen: Sequence[torch.nn.Module], unlearned: Collection[int] = ()
) -> Any:
    """`unlearned` are tokens that the model is to write, and that its head cannot tell from others."""
    peft = import_extra("peft", "lora")
    named = [] if lora.modules == ["all-linear"] else lora.modules or []
    present = [f".{name}" for name, _ in model.named_modules()]
    for module in named:  # peft is content if any one of them matches
        if not any(name.endswith(f".{module}") for name in present):
            hint = suggest(module, {name.rpartition(".")[2] for name in present})
            raise RollwiseError(f"lora.modules does not fit this model: it has no '{module}'.{hint}")
    barred = [name for name, module in model.named_modules() if module in frozen]
    if not named and model.config.model_type in _MAMBAS:  # their kernels read these weights without calling the layers
        barred += ["out_proj", "dt_proj"]
    if not named:  # a router may be a linear layer, but it returns the choice of experts too
        barred += [name for name, module in model.named_modules() if _is_linear_router(module)]
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=named or "all-linear",
        exclude_modules=barred or None,
        trainable_token_indices=_rows(model, lora, unlearned),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model .* `tie_word_embeddings=True`")  # `merged` unties them
        torch.manual_seed(seed)
        try:
            adapter = peft.get_peft_model(model, config)
        except ValueError as error:
            raise RollwiseError(f"lora.modules does not fit this model: {error}") from error
    if lora.start:
        start_from(adapter, lora.start)
    return adapter


def _is_linear_router(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) and type(module).__name__.endswith("Router")


def _rows(model: Any, lora: LoraSettings, unlearned: Collection[int]) -> Rows | None:
    embedding, head = layer_names(model)
    adapted = [name for name in (embedding, head) for module in lora.modules or () if f".{name}".endswith(f".{module}")]
    by_default = [] if head in adapted else sorted(unlearned)  # an adapter on the head moves every row of it
    tokens = by_default if lora.tokens is None else lora.tokens
    if lora.start and (rows := start_config(lora.start).trainable_token_indices):
        if lacking := sorted(set(tokens) - set(tokens_in(rows))):
            raise RollwiseError(
                f"The adapter trains the rows of some tokens, and needs those of {lacking} too. "
                "Merge it into the model, and train a new one."
            )
        own: Rows = rows
        return own
    if tokens and adapted:
        raise RollwiseError(
            f"The rows of the tokens {tokens} are to be trained, which peft cannot do beside an adapter on "
            f"{adapted[0]}. Take that out of lora.modules."
        )
    return rows_of(model, tokens)
