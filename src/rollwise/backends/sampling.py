"""Sampling tokens from logits, with noise that depends only on a segment's key and the position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rollwise.errors import RollwiseError
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

Drawn = tuple[int, float, float]  # a token, its log-prob, and the entropy of its distribution

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(eq=False, slots=True)
class Draft:
    """A segment that is being written."""

    segment: Segment
    last: int
    """The token that the model reads next."""
    temperature: float
    is_rescored: bool = False
    """Whether its log-probs are taken at the segment's temperature, in place of the one that it is drawn at."""
    tokens: list[int] = field(default_factory=list)


Row = Sequence[Draft]  # those that agree in all inputs and in their temperatures, and so share a row of logits


def members(rows: Sequence[Row]) -> tuple[list[Draft], list[int]]:
    """The drafts of all rows, and the row of each."""
    return [draft for row in rows for draft in row], [place for place, row in enumerate(rows) for _ in row]


def draw_rows(rows: Sequence[Row], logits: Tensor, truncation: Truncation) -> list[Drawn]:
    """A draw for each draft."""
    drafts, places = members(rows)
    keys = [draft.segment.key for draft in drafts]
    positions = [len(draft.tokens) for draft in drafts]
    drawn = sample_tokens(logits, [row[0].temperature for row in rows], keys, positions, truncation, places)
    if not any(draft.is_rescored for draft in drafts):
        return drawn
    tokens = torch.tensor([token for token, _, _ in drawn], device=logits.device)
    logprobs = tempered(logits, logits.new_tensor([row[0].segment.temperature for row in rows], dtype=torch.float32))
    rescored = scores(logprobs, tokens.new_tensor(places), tokens, truncation).tolist()
    return [(token, score, entropy) for (token, _, entropy), score in zip(drawn, rescored, strict=True)]


def tempered(logits: Tensor, temperatures: Tensor) -> Tensor:
    """The log-probs of each row at its temperature, where 0 counts as 1."""
    return (logits.float() / temperatures.masked_fill(temperatures == 0, 1)[:, None]).log_softmax(-1)


def scores(logprobs: Tensor, places: Tensor, tokens: Tensor, truncation: Truncation) -> Tensor:
    """Each token's log-prob in the row at its place, after a truncation that keeps it, as the learner's does.

    No row is copied for its tokens, of which there may be many times `engine.max_rows`.
    """
    kept = truncation.apply(logprobs)
    log_kept_mass = (logprobs.amax(-1) - kept.amax(-1))[places]
    plain = logprobs[places, tokens]
    truncated = kept[places, tokens]
    return torch.where(truncated.isfinite(), truncated, plain - torch.logaddexp(log_kept_mass, plain))


def sample_tokens(
    logits: Tensor,
    temperatures: Sequence[float],
    keys: Sequence[int],
    positions: Sequence[int],
    truncation: Truncation,
    places: Sequence[int] | None = None,
) -> list[Drawn]:
    """A draw for each key, from the row at its place: by default, one from each. Temperature 0 takes the likeliest.

    This is Gumbel-max in two stages, a block of the vocabulary and then a token in it. It is exact, and
    needs noise for twice the root of the vocabulary instead of all of it.
    """
    rows, vocabulary = logits.shape
    logits = logits.float()
    if any(temperature not in (0, 1) for temperature in temperatures):
        logits = logits / logits.new_tensor([temperature or 1 for temperature in temperatures]).unsqueeze(1)
    probs = whole = logits.softmax(-1)  # the one large tensor that is made: each costs page faults
    if truncation != Truncation():
        probs = truncation.apply(logits.log_softmax(-1)).exp_()

    width = block_width(vocabulary)
    blocks = (F.pad(probs, (0, -vocabulary % width)) if vocabulary % width else probs).view(rows, -1, width)
    # The largest log p + Gumbel noise is the largest p / exponential noise.
    noise = torch.from_numpy(_exponential(keys, positions, blocks.shape[1] + width)).to(logits.device)
    row = torch.tensor(places or range(rows), device=logits.device)
    block = (blocks.sum(-1)[row] / noise[:, width:]).argmax(-1)
    tokens = block * width + (blocks[row, block] / noise[:, :width]).argmax(-1)
    if 0 in temperatures:
        tokens = torch.where(logits.new_tensor(temperatures)[row] == 0, logits.argmax(-1)[row], tokens)

    picked = probs[row, tokens].log().tolist()
    require_finite(sum(picked))
    log_totals = logits[row, tokens] - whole[row, tokens].log()
    entropies = (log_totals - whole.mul_(logits).nansum(-1)[row]).clamp(min=0)
    return list(zip(tokens.tolist(), picked, entropies.tolist(), strict=True))


def block_width(vocabulary: int) -> int:
    return 1 << math.ceil(math.log2(vocabulary) / 2)


def seeds(keys: Sequence[int], positions: Sequence[int] | NDArray[np.int64]) -> NDArray[np.uint64]:
    """Of the streams that give the noise of one token each."""
    return _mix(np.array(keys, np.uint64) + np.array(positions, np.uint64) * _GOLDEN)


def require_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        raise RollwiseError(
            "The model's logits are not finite: its weights are damaged, or lr is too high. "
            "On a card without bfloat16 they may also overflow float16: set engine.dtype to float32."
        )


def _exponential(keys: Sequence[int], positions: Sequence[int], count: int) -> NDArray[np.float32]:
    """[rows, count] exponential variates, from SplitMix64 streams seeded by key and position."""
    bits = _mix(seeds(keys, positions)[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return (-np.log(uniform)).astype(np.float32)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
