import numpy as np
import torch

from rollwise.backends.cpu.arena import Arena

MIB = 2**18  # floats


def test_living_tensors_never_overlap_and_freed_places_join():
    arena, rng, living = Arena(2**26), np.random.default_rng(0), {}
    lowest = arena.empty(MIB).data_ptr()
    for mark in range(300):
        living[mark] = arena.empty(int(rng.integers(MIB // 2, 3 * MIB))).fill_(mark)[1:]  # only a view is left
        if len(living) > 12:
            old = rng.choice(list(living))
            assert (living.pop(old) == old).all()
    living.clear()
    assert arena.empty(64 * MIB).data_ptr() == lowest


def test_a_full_arena_leaves_the_rest_to_the_system():
    arena = Arena(2**20)
    first, second = arena.empty(MIB).fill_(1), arena.empty(2, MIB, dtype=torch.int32).fill_(2)
    assert first.sum() == MIB and second.sum() == 4 * MIB


def test_an_arena_that_cannot_be_mapped_leaves_all_to_the_system():
    assert Arena(2**60).empty(MIB).fill_(1).sum() == MIB
