"""What a backend is. A policy is a loaded model on one of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from rollwise.backends.kv_cache import KVCache, PageTables, Span
from rollwise.backends.memory import Extent
from rollwise.backends.sampling import Drawn, Row
from rollwise.ledger import Ledger
from rollwise.models.head import Loss, Targets
from rollwise.models.loaded import LoadedModel
from rollwise.models.routers import RouterLogits
from rollwise.models.truncation import Truncation
from rollwise.tree import Segment

if TYPE_CHECKING:
    from rollwise.backends.stock.attention import Plan
    from rollwise.backends.tolerances import Tolerance

# From a segment's place in a pass, and the router logits along its path, its router loss.
Balance = Callable[[int, RouterLogits], Tensor]


@dataclass(eq=False, kw_only=True)
class Policy(LoadedModel):
    backend: Backend

    @classmethod
    def of(cls, loaded: LoadedModel, backend: Backend) -> Policy:
        return cls(**{field.name: getattr(loaded, field.name) for field in fields(LoadedModel)}, backend=backend)


@dataclass(frozen=True)
class PassInputs:
    """One pass of the learner through the model."""

    segments: Sequence[Segment]
    """Those whose log-probs are wanted. Each shares with the one before it the inputs that their paths begin with."""
    targets: Targets
    """The tokens of `segments`."""
    ledger: Ledger


class Backend(Protocol):
    """A way to compute a model. It is a value and holds no weights, so it also serves a reference or shards."""

    @property
    def name(self) -> str:
        """In `engine.kernels`, and in a run's record."""

    def logits(self, policy: Policy, segment: Segment) -> Tensor:
        """[inputs, vocabulary], for a prompt."""

    def logprobs(self, policy: Policy, inputs: PassInputs) -> Tensor:
        """Of the targets, without a gradient."""

    def backward(
        self,
        policy: Policy,
        inputs: PassInputs,
        loss: Loss,
        prefix: Prefix | None = None,
        balance: Balance | None = None,
    ) -> None:
        """Add the gradient of the loss to the weights'."""

    def recomputing(self, policy: Policy, extent: Extent) -> AbstractContextManager[None]:
        """Within it, passes keep fewer activations."""

    @property
    def shared_prefix(self) -> Callable[[Policy, Segment, int], Prefix] | None:
        """What computes the first inputs of a prompt once for several passes, if it can."""

    def runner(self, policy: Policy) -> Runner | None:
        """The sampler's side. A backend that keeps no state for a segment has none."""

    def tolerance(self, policy: Policy) -> Tolerance:
        """How far its rounding takes it from the stock model."""

    def finer(self, policy: Policy) -> tuple[Policy, Tolerance] | None:
        """The same code in float32, if it rounds coarsely and the weights allow. A small fault hides in rounding."""

    @property
    def computes_weight_gradients(self) -> bool:
        """By code of its own, where others leave that to autograd."""


class Prefix(Protocol):
    length: int

    def before(self, plan: Plan) -> Plan:
        """The plan of a row that leaves the prefix out, and reads its keys and values."""

    def backward(self) -> None:
        """Pass on the gradients that the passes have added up."""


class Runner(Protocol):
    """Runs one rollout. The scheduler decides what the cache holds, and the runner computes it."""

    cache: KVCache
    """Each layer's state for each entry. It exists within a session."""
    stride: int
    """The most tokens that it draws for a row before the scheduler sees them."""
    prefill_tokens: int
    """In one forward pass."""
    tokens_per_read: int
    """Its attention reads a longer path in parts, and merges them."""

    def session(self, ledger: Ledger, pages: int | None = None) -> AbstractContextManager[None]:
        """Take up the latest weights, and allocate the cache: by default as many pages as the settings allow."""

    def prefill(self, spans: Sequence[Span]) -> None: ...

    def decode(self, tokens: Sequence[int], segments: Sequence[Segment], pages: PageTables) -> Tensor:
        """The [rows, vocabulary] logits after one more token of each. The next call may overwrite them."""

    def draw(self, rows: Sequence[Row], logits: Tensor, truncation: Truncation) -> list[Drawn]:
        """The next token of each draft of the rows."""

    def advance(
        self, rows: Sequence[Row], pages: PageTables, counts: Sequence[int], truncation: Truncation
    ) -> list[list[Drawn]]:
        """Decode `counts` tokens for the rows, whose pages have room for them, and draw as many for each draft.

        A row goes on with the tokens of its first draft. So another's draws hold only until the two differ.
        """
