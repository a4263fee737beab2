"""The reference for merging: every answer has a row of its own in the sampler, and its own tokens in the learner."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from rollwise.inference import scheduler
from rollwise.inference.prefix_tree import PrefixTree
from rollwise.models import prefixes


def by_place(segment):
    """In place of its inputs, numbers that tell its path from any other, and whose bytes sort it depth first."""
    below = segment.path()[1:]
    places = [own.parent.children.index(own) for own in below]
    return np.repeat(places, [len(own.tokens) for own in below]).astype(">i4")


def add_apart(tree, segment, tip):
    tree._tips[segment] = tip


@contextmanager
def unmerged():
    with (
        mock.patch.object(scheduler, "_next_read", id),
        mock.patch.object(PrefixTree, "add", add_apart),
        mock.patch.object(prefixes, "_below_prompt", by_place),
    ):
        yield
