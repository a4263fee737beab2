"""How a tree of whole answers grows."""

from collections.abc import Callable, Sequence

from rollwise.methods.rollout import batched
from rollwise.methods.writers import Writer
from rollwise.policy.sampler import Request
from rollwise.tree import Segment, Tree

# Sets each leaf's reward, and returns whether it is correct.
Judge = Callable[[list[tuple[Tree, Segment]]], Sequence[bool]]


async def group(tree: Tree, writer: Writer, judge: Judge, count: int, request: Request) -> bool:
    """Add and score `count` answers. Returns whether any is correct."""
    leaves = await writer.answers(tree, [tree.root] * count, request)
    return any(await batched(judge, [(tree, leaf) for leaf in leaves]))


async def explore(
    tree: Tree, writer: Writer, judge: Judge, count: int, request: Request, more: int, hotter: Request
) -> None:
    """A group; and a larger, hotter one if the prompt is hard, by correctness and not by reward."""
    if not await group(tree, writer, judge, count, request):
        await group(tree, writer, judge, more, hotter)
