"""Tokens whose rows of the embedding and the head are trained beside an adapter, by peft's `trainable_token_indices`.

A base model has rows for control tokens that its training never saw. They are all but equal, so no change to the
layers below the head can make one of those tokens likely and the others not.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from rollwise.errors import RollwiseError
from rollwise.models.vocabulary import is_tied, layer_names, vocabulary_size

Rows = list[int] | dict[str, list[int]]  # as peft takes them: for the embedding, or by the names of layers

_INDISTINCT = 0.05  # of a row's usual length; SmolLM2's <|im_end|> is at 0.015 before it is tuned, and 0.14 after
_CHUNK = 8192  # rows that are in float32 at a time


@torch.no_grad()
def indistinct(model: Any, tokens: Collection[int]) -> set[int]:
    """Those whose row of the head is nearly zero, or nearly another token's."""
    if not tokens:
        return set()
    ids = sorted(tokens)
    head = model.get_output_embeddings().weight
    rows = head[ids].float()
    lengths = torch.cat([chunk.float().norm(dim=1) for chunk in head.split(_CHUNK)])
    distances = torch.cat([torch.cdist(rows, chunk.float()) for chunk in head.split(_CHUNK)], dim=1)
    distances[range(len(ids)), ids] = lengths[ids]  # in place of a row's distance from itself, that from zero
    is_close = distances.amin(1) < _INDISTINCT * lengths.median()
    return {token for token, close in zip(ids, is_close.tolist(), strict=True) if close}


def rows_of(model: Any, tokens: Sequence[int]) -> Rows | None:
    """In the embedding and in the head. peft ties the rows of tied layers."""
    size = vocabulary_size(model)
    if beyond := [token for token in tokens if token >= size]:
        raise RollwiseError(f"lora.tokens has {beyond[0]}, and the model has only {size:,} tokens.")
    embedding, head = layer_names(model)
    ids = list(dict.fromkeys(tokens))
    return dict.fromkeys([embedding] if is_tied(model) else [embedding, head], ids) if ids else None


def tokens_in(rows: Rows | None) -> list[int]:
    """In the order of their rows."""
    first, *others = rows.values() if isinstance(rows, dict) else [rows or []]
    if any(ids != first for ids in others):
        raise RollwiseError("trainable_token_indices should name the same tokens for the embedding and the head.")
    return list(first)
