"""The trie of the cache's entries. What paths have in common is one entry, whichever segments they run through."""

from collections.abc import Iterable, Sequence

import numpy as np

from rollwise.backends.kv_cache import Entry
from rollwise.models.prefixes import SHORTEST, common_length
from rollwise.tree import Segment


class PrefixTree:
    def __init__(self) -> None:
        self._tips: dict[Segment, Entry] = {}
        self._by_inputs: dict[tuple[Entry | None, bytes], Entry] = {}  # the same, by the parent's tip and its inputs
        self._shared: dict[tuple[Entry | None, bytes], list[Entry]] = {}  # parts of prompts, by their first inputs

    def tip(self, segment: Segment) -> Entry:
        """The entry in which its inputs end. Its prompt has been added."""
        unknown = []
        while segment not in self._tips:
            assert segment.parent is not None
            unknown.append(segment)
            segment = segment.parent
        for below in reversed(unknown):
            self.add(below, Entry(below, self._tips[segment], below.inputs))
            segment = below
        return self._tips[segment]

    def add(self, segment: Segment, tip: Entry) -> None:
        """Say where a segment's inputs end. If they are known already, what follows them goes on from there."""
        above = self._tips[segment.parent] if segment.parent else None
        self._tips[segment] = self._by_inputs.setdefault((above, segment.inputs.tobytes()), tip)

    def add_prompts(self, roots: Iterable[Segment]) -> None:
        """Cut them where they part. Cuts are final, so those that are added together share the most."""
        new = [root for root in dict.fromkeys(roots) if root not in self._tips]
        # Equal placeholders may stand for different pictures.
        self._tips |= {root: Entry(root, None, root.inputs) for root in new if root.images}
        self._cut(None, [root for root in new if not root.images])

    def _cut(self, parent: Entry | None, roots: Sequence[Segment]) -> None:
        """All these prompts begin with the path to `parent`."""
        start = parent.end if parent else 0
        groups: dict[bytes, list[Segment]] = {}
        for root in roots:
            if len(root.inputs) < start + SHORTEST:
                self._finish(parent, root)
            else:
                groups.setdefault(root.inputs[start : start + SHORTEST].tobytes(), []).append(root)
        for beginning, group in groups.items():
            for piece in self._shared.get((parent, beginning), ()):
                fits = {root: np.array_equal(root.inputs[start : piece.end], piece.inputs) for root in group}
                self._cut(piece, [root for root in group if fits[root]])
                group = [root for root in group if not fits[root]]
            if len(group) > 1:
                length = min(common_length(group[0].inputs, root.inputs) for root in group[1:])
                piece = Entry(group[0], parent, group[0].inputs[start:length])
                self._shared.setdefault((parent, beginning), []).append(piece)
                self._cut(piece, group)
            elif group:
                self._finish(parent, group[0])

    def _finish(self, parent: Entry | None, root: Segment) -> None:
        rest = root.inputs[parent.end if parent else 0 :]
        self.add(root, parent if parent and not len(rest) else Entry(root, parent, rest))
