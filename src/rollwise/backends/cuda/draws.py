"""The tokens of several decode steps. They stay on the device until the last is drawn."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.cuda.kernels.sampling import draw
from rollwise.backends.sampling import Drawn, Row, members, require_finite, scores, seeds, tempered
from rollwise.backends.transfer import upload
from rollwise.models.truncation import Truncation


class Draws:
    def __init__(self, rows: Sequence[Row], steps: int, truncation: Truncation, device: torch.device) -> None:
        drafts, places = members(rows)
        keys = [draft.segment.key for draft in drafts]
        written = np.array([len(draft.tokens) for draft in drafts])
        self._seeds = [upload(seeds(keys, written + step).view(np.int64), device) for step in range(steps)]
        self._temperatures = upload(np.array([row[0].temperature for row in rows], np.float32), device)
        self._scored_at: Tensor | None = None
        if any(draft.is_rescored for draft in drafts):
            self._scored_at = upload(np.array([row[0].segment.temperature for row in rows], np.float32), device)
        self._places = upload(np.array(places, np.int64), device)
        self._firsts: Tensor | slice = slice(None)
        if len(drafts) > len(rows):
            self._firsts = upload(np.searchsorted(places, range(len(rows))), device)
        self._truncation = truncation
        self._results: list[Tensor] = []

    def next(self, logits: Tensor) -> Tensor:
        """The token that each row reads next."""
        noise = self._seeds[len(self._results)]
        tokens, logprobs, entropies = draw(logits, self._temperatures, noise, self._places)
        if self._truncation != Truncation():
            kept = self._truncation.apply(tempered(logits, self._temperatures))
            tokens, logprobs, _ = draw(kept, self._temperatures.sign(), noise, self._places)
        if self._scored_at is not None:
            logprobs = scores(tempered(logits, self._scored_at), self._places, tokens, self._truncation)
        self._results.append(torch.stack([tokens.float(), logprobs, entropies], dim=1))
        return tokens[self._firsts]

    def fetch(self) -> list[list[Drawn]]:
        """What was drawn for each draft. Only here does the host wait for the device."""
        results = torch.stack(self._results, dim=1).cpu().numpy()  # [drafts, steps, 3]
        require_finite(float(results[..., 1].sum()))
        columns = (results[..., 0].astype(np.int64).tolist(), results[..., 1].tolist(), results[..., 2].tolist())
        return [list(zip(*own, strict=True)) for own in zip(*columns, strict=True)]
