"""Pictures on the tuned path: their features take the placeholders' place among a packed row's embeddings."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollwise.tree import Segment

# Their features enter with the embeddings and nowhere else, and they attend causally. Each has a parity test.
TUNED = ("idefics3", "qwen2_5_vl")
_CACHE_BYTES = 2**30

Runs = Iterable[tuple[Segment, int]]  # whose rows a packed row holds, and how many, in order


def tower(model: Any) -> list[nn.Module]:
    """All modules before the language model: the vision encoder, and what projects its output."""
    language = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return [module for module in model.modules() if language.isdisjoint(module.modules())]


def stock_inputs(root: Segment | None, rows: int, length: int, device: torch.device) -> dict[str, Tensor]:
    """What the stock model needs besides the ids of `rows` sequences of one length that start with `root`."""
    inputs = root.images.inputs() if root and root.images else {}
    for name, value in inputs.items():
        if name.endswith("token_type_ids"):  # they cover the processor's text, without a BOS or the answer
            assert root is not None
            inputs[name] = nn.functional.pad(value, (len(root.tokens) - value.shape[1], length - len(root.tokens)))
    return {name: torch.cat([value] * rows).to(device) for name, value in inputs.items()}


class Vision:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._placeholder = model.config.image_token_id
        modules = tower(model)
        self._trained = any(w.requires_grad for module in modules for w in module.parameters(recurse=False))
        self._adapted: list[Any] = [module for module in modules if hasattr(module, "lora_A")]
        self._features: dict[str, Tensor] = {}  # least recently used first
        self._version = 0
        self._axes: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def inputs(self, tokens: Tensor, positions: Tensor, runs: Runs, version: int) -> dict[str, Tensor]:
        """The model's `inputs_embeds` and `position_ids` for one packed row, with weights at `version`."""
        if self._trained and version != self._version:
            self._features = {}
            self._version = version
        embeddings = self._model.get_input_embeddings()(tokens)
        places = positions.cpu().numpy()
        axes = positions.repeat(3, 1) if hasattr(self._model.model, "get_rope_index") else None
        filled = []
        features = []
        for root, rows in _rows_by_picture(runs).items():
            last = len(root.tokens) - 1
            marked = root.tokens == self._placeholder
            at = np.minimum(places[rows], last)
            if (seen := marked[at] & (places[rows] <= last)).any():
                filled.append(rows[seen])
                features.append(self._encoded(root.images)[np.cumsum(marked)[at[seen]] - 1])
            if axes is not None:  # after the prompt, all axes count on together
                axes[:, rows] = (self._prompt_axes(root)[:, at] + torch.from_numpy(places[rows] - at)).to(axes.device)
        if filled:
            where = torch.from_numpy(np.concatenate(filled)).to(tokens.device)
            embeddings = embeddings.index_copy(0, where, torch.cat(features).to(embeddings.dtype))
        return {"inputs_embeds": embeddings[None], "position_ids": positions[None] if axes is None else axes[:, None]}

    def forget(self) -> None:
        """The tower's weights have been replaced."""
        self._features = {}

    def _encoded(self, images: Any) -> Tensor:
        as_reference = any(layer.disable_adapters for layer in self._adapted)  # those features are not the policy's
        if as_reference or (self._trained and torch.is_grad_enabled()):
            return self._encode(images)
        features = {digest: self._cached(digest, alone) for digest, alone in images.one_by_one().items()}
        return torch.cat([features[picture.digest] for picture in images.pictures])

    def _cached(self, digest: str, alone: Any) -> Tensor:
        """Picture by picture, since prompts may share some, such as those of examples."""
        if (features := self._features.pop(digest, None)) is None:
            with torch.inference_mode(False), torch.no_grad():  # the learner may use what the sampler made
                features = self._encode(alone)
            while self._features and sum(f.nbytes for f in self._features.values()) > _CACHE_BYTES:
                del self._features[next(iter(self._features))]
        self._features[digest] = features
        return features

    def _encode(self, images: Any) -> Tensor:
        inputs = {k: v.to(self._model.device) for k, v in images.inputs().items() if not k.endswith("token_type_ids")}
        pieces = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat([piece.flatten(0, -2) for piece in pieces])

    def _prompt_axes(self, root: Segment) -> Tensor:
        if root.images not in self._axes:
            ids = torch.from_numpy(root.tokens).long()[None]
            axes, _ = self._model.model.get_rope_index(
                ids, mm_token_type_ids=(ids == self._placeholder).int(), image_grid_thw=root.images.grid
            )
            self._axes[root.images] = axes[:, 0]
        return self._axes[root.images]


def _rows_by_picture(runs: Runs) -> dict[Segment, Any]:
    """The rows below each prompt that has pictures."""
    rows: dict[Segment, list[int]] = {}
    start = 0
    for segment, count in runs:
        if (root := segment.path()[0]).images:
            rows.setdefault(root, []).extend(range(start, start + count))
        start += count
    return {root: np.array(own, np.int64) for root, own in rows.items()}
