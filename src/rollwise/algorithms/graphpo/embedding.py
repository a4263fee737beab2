"""States from text: the embedding of an unfinished answer or of its summary, and the numbers in that."""

import re

import numpy as np
import transformers

from rollwise.algorithms.graphpo.merging import State
from rollwise.algorithms.settings import GraphSettings
from rollwise.data.problem import Problem
from rollwise.data.prompts import Prompter
from rollwise.data.settings import ChatSettings
from rollwise.errors import RollwiseError, import_extra
from rollwise.inference.request import Request
from rollwise.inference.startup import load_policy, sampler_for
from rollwise.ledger import Ledger
from rollwise.models.memory import choose_device
from rollwise.models.settings import EngineSettings
from rollwise.models.truncation import Truncation
from rollwise.rollout.growth import batched, extend, grow
from rollwise.rollout.task import Task
from rollwise.tree import Segment

# A minus is a sign unless it follows an operand.
_NUMBER = re.compile(r"(?:(?<![\w)\]}])(?<![\d)\]}] )-)?\d+(?:\.\d+)?")


def numbers(text: str) -> frozenset[str]:
    """`x = 3` and `x = -3` embed alike, so states merge only if these agree too."""
    return frozenset(_NUMBER.findall(text.replace("\N{MINUS SIGN}", "-")))


class Embedder:
    def __init__(self, name: str, engine: EngineSettings, ledger: Ledger) -> None:
        library = import_extra("sentence_transformers", "embeddings")
        transformers.logging.disable_progress_bar()
        try:
            self._model = library.SentenceTransformer(
                name, device=str(choose_device(engine)), trust_remote_code=engine.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise RollwiseError(f"Cannot load graph.embedder '{name}': {str(error).splitlines()[0]}") from error
        self._ledger = ledger

    def states(self, texts: list[str]) -> list[State]:
        """A blank text says nothing about its state, and merges with no other."""
        with self._ledger.timed("embed"):
            distinct = list(dict.fromkeys(texts))
            tails = [self._tail(text) for text in distinct]
            vectors = self._model.encode(tails, normalize_embeddings=True, show_progress_bar=False)
            states = {t: State(numbers(t) if t.strip() else None, v) for t, v in zip(distinct, vectors, strict=True)}
        return [states[text] for text in texts]

    def _tail(self, text: str) -> str:
        """The end of a text that exceeds the window. The library would keep the opening, which paths share."""
        room = self._model.max_seq_length - 8  # special tokens, and a word cut in two
        encoded = self._model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = encoded["offset_mapping"]
        return text[offsets[-room][0] :] if len(offsets) > room else text


class Summariser:
    """Greedy summaries of unfinished answers, by the policy or by a frozen model, without the problem."""

    def __init__(self, settings: GraphSettings, task: Task, engine: EngineSettings, ledger: Ledger) -> None:
        self._settings = settings
        self._ledger = ledger
        self._request = Request(0, settings.summary_tokens, cost="tokens/summary")
        self._frozen = load_policy(settings.summariser, engine) if settings.summariser else None
        self._tokenizer = self._frozen.tokenizer if self._frozen else task.tokenizer
        # The task's system prompt is about solving; its template and arguments still apply to the policy.
        self._prompter = Prompter(self._tokenizer, None, ChatSettings() if self._frozen else task.chat)

    async def summarise(self, paths: list[str]) -> list[str]:
        distinct = list(dict.fromkeys(paths))
        written = await (batched(self._write_frozen, distinct) if self._frozen else self._write(distinct))
        summaries = dict(zip(distinct, written, strict=True))
        return [summaries[path] for path in paths]

    async def _write(self, paths: list[str]) -> list[str]:
        """Ask whichever sampler drives this coroutine."""
        prompts = [Problem(self._settings.summary_prompt.replace("{path}", path)) for path in paths]
        roots = [Segment(np.array(self._prompter.encode(prompt), np.int32)) for prompt in prompts]
        summaries = await extend([(root, self._request) for root in roots])
        return [self._tokenizer.decode(summary.tokens, skip_special_tokens=True) for summary in summaries]

    def _write_frozen(self, paths: list[str]) -> list[str]:
        assert self._frozen is not None
        with self._ledger.timed("summarise"):
            (summaries,) = grow(sampler_for(self._frozen, Truncation(), self._ledger), [self._write(paths)])
        return summaries
