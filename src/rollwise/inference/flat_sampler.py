"""The plain sampler, for models that tree attention cannot serve. It shares nothing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from rollwise.inference.sampler import Sampler
from rollwise.models.vision import stock_inputs
from rollwise.tree import Segment


class FlatSampler(Sampler):
    """Runs `generate`, which knows every model's cache, but draws the tokens as every sampler does."""

    @contextmanager
    def session(self) -> Iterator[None]:
        model = self.policy.model
        own = model.generation_config
        model.generation_config = GenerationConfig()  # no default may apply
        try:
            with torch.no_grad():
                yield
        finally:
            model.generation_config = own
            self._waiting.clear()

    def step(self) -> list[Segment]:
        # Siblings go together: they need no padding, which recurrent layers would read.
        sequences = [self._waiting.popleft()]
        most = self.policy.settings.max_rows
        parent = sequences[0].segment.parent
        assert parent is not None
        while self._waiting and self._waiting[0].segment.parent is parent and len(sequences) < most:
            sequences.append(self._waiting.popleft())

        def force_sampled_token(_: Tensor, logits: Tensor) -> Tensor:
            live = [index for index, sequence in enumerate(sequences) if not sequence.segment.finish]
            self._advance([sequences[index] for index in live], logits[live])
            forced = torch.full_like(logits, -math.inf)
            forced[range(len(sequences)), [sequence.last for sequence in sequences]] = 0
            return forced

        def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return ids.new_full(
                (len(sequences),), all(sequence.segment.finish for sequence in sequences), dtype=torch.bool
            )

        prefix = torch.from_numpy(parent.sequence()).long().to(self.policy.device).repeat(len(sequences), 1)
        self.ledger.add("tokens/prefilled", prefix.numel())
        with self.policy.autocast():
            self.policy.model.generate(
                prefix,
                attention_mask=torch.ones_like(prefix),
                **stock_inputs(parent.path()[0], len(sequences), prefix.shape[1], prefix.device),
                **self.policy.without_routers,
                do_sample=False,
                max_new_tokens=max(sequence.room for sequence in sequences),
                logits_processor=LogitsProcessorList([force_sampled_token]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
        return [sequence.segment for sequence in sequences]
