"""From a model's name to a policy on the fastest backend that passes the start-up check, and its sampler."""

import gc
import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch

from rollwise.backends.base import Policy
from rollwise.backends.choice import choose_backend
from rollwise.backends.flat import Flat
from rollwise.data.chat import find_template, own_template
from rollwise.data.settings import ChatSettings
from rollwise.errors import RollwiseError
from rollwise.inference.flat_sampler import FlatSampler
from rollwise.inference.sampler import Sampler
from rollwise.inference.scheduler import TreeSampler
from rollwise.ledger import Ledger
from rollwise.models.loading import ControlIds, Pictures, load_stock
from rollwise.models.settings import EngineSettings, LoraSettings
from rollwise.models.tokenizers import load_readers
from rollwise.models.truncation import Truncation

log = logging.getLogger(__name__)


def load_policy(
    name: str,
    settings: EngineSettings,
    lora: LoraSettings | None = None,
    stop_tokens: Sequence[str] = (),
    seed: int = 0,
    pictures: Pictures = "none",
    *,
    chat: ChatSettings | None = None,
    taught: Collection[int] = (),
) -> Policy:
    """Load a model to train; or, without `lora` settings, only to sample from.

    Its answers end where the template of `chat` ends a turn. `taught` are the control tokens of supervised turns.
    """
    tokenizer, processor = load_readers(name, pictures != "none", settings.trust_remote_code)
    stops = [_token_id(tokenizer, token) for token in stop_tokens]
    ids = ControlIds(_turn_ends(tokenizer, chat, taught), stops, taught)
    policy = Policy.of(load_stock(name, tokenizer, processor, settings, lora, ids, seed, pictures), Flat())
    if policy.dtype == torch.float16 and _overflows(policy):
        if settings.dtype == "float16":
            raise RollwiseError(f"{name} overflows in float16. Set engine.dtype to float32 or bfloat16.")
        log.warning("%s overflows in float16, so it runs in float32, which takes more memory.", name)
        del policy
        gc.collect()
        settings = settings.model_copy(update={"dtype": "float32"})
        policy = Policy.of(load_stock(name, tokenizer, processor, settings, lora, ids, seed, pictures), Flat())
    if policy.device.type == "cuda":  # cuDNN builds a plan for each shape, and hardly any shape comes twice
        torch.backends.cuda.enable_cudnn_sdp(False)
    if reason := choose_backend(policy, pictures != "none"):
        log.warning("%s takes the flat path, which is slower and shares no prefix: %s.", name, reason)
    return policy


def sampler_for(policy: Policy, truncation: Truncation, ledger: Ledger) -> Sampler:
    return (TreeSampler if policy.backend.runner(policy) else FlatSampler)(policy, truncation, ledger)


@torch.no_grad()
def _overflows(policy: Policy) -> bool:
    """A model's largest activations are those of its first token and of punctuation, so a short text shows them."""
    ids = policy.tokenizer.encode("a baker has 48 rolls, and sells 12.\n\nhow many are left?") or [0]
    tokens = torch.tensor(ids, device=policy.device) % policy.vocabulary
    return not policy.flat_logits(tokens, len(tokens)).amax(-1).isfinite().all()


def _turn_ends(tokenizer: Any, chat: ChatSettings | None, taught: Collection[int]) -> set[int]:
    """Those of the model's own template count too, since raw prompts may be written in it."""
    templates = [find_template(tokenizer, chat) if chat else None, own_template(tokenizer)]
    ends = set()
    for template in filter(None, templates):
        ends.update(tokenizer.convert_tokens_to_ids(template.turn_ends))
        ends.update(token for token in tokenizer.convert_tokens_to_ids(template.trained_ends) if token in taught)
    return ends


def _token_id(tokenizer: Any, token: str) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise RollwiseError(f"The stop token {token!r} is {len(ids)} tokens of this model, not one.")
    return int(ids[0])
