"""Where answers agree, the head predicts their token once, and each answer takes its own loss from that."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollwise.backends.stock.packed import Packed
from rollwise.models.head import Loss, Targets
from rollwise.tree import Segment


class Distinct:
    """The targets that differ in their row, their token or their temperature, in the order of their first use."""

    def __init__(self, packed: Packed, segments: Sequence[Segment], targets: Targets) -> None:
        device = targets.tokens.device
        rows = np.concatenate([packed.paths[segment][segment.input_start :] for segment in segments])
        tokens = np.concatenate([segment.tokens for segment in segments])
        temperatures = np.repeat([s.temperature for s in segments], [len(s.tokens) for s in segments])
        columns = np.column_stack([rows, tokens, temperatures])
        _, firsts, kinds = np.unique(columns, axis=0, return_index=True, return_inverse=True)
        kept = np.sort(firsts)
        places = np.searchsorted(kept, firsts[kinds.ravel()])  # of each target, among the kept ones
        users = np.argsort(places, kind="stable")

        self.rows = torch.from_numpy(rows[kept]).to(device)
        """The final state that predicts each of `targets`."""
        chosen = torch.from_numpy(kept).to(device)
        self.targets = Targets(targets.tokens[chosen], targets.temperatures[chosen], targets.truncation)
        self._places = torch.from_numpy(places).to(device)
        self._users = torch.from_numpy(users).to(device)
        self._first_users = np.searchsorted(places[users], np.arange(len(kept) + 1))

    def spread(self, logprobs: Tensor) -> Tensor:
        """From one for each distinct target to one for each of all."""
        return logprobs[self._places]

    def summed(self, loss: Loss) -> Loss:
        """A loss of all targets, as one of the distinct ones."""

        def of_distinct(logprobs: Tensor, part: slice | Tensor) -> Tensor:
            assert isinstance(part, slice)
            users = self._users[self._first_users[part.start] : self._first_users[part.start + len(logprobs)]]
            return loss(logprobs[self._places[users] - part.start], users)

        return of_distinct
