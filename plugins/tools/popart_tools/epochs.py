"""Goes through an epoch: its order, its share for each rank, and where a checkpoint left it."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from popart.plugin import PopartWarning, Ranks
from popart_tools.batches import Batches, Portion
from popart_tools.checkpoint import Position


def start_epoch(
    batches: Batches, shuffle: bool, ranks: Ranks, steps: int, loaded: Position | None
) -> Position:
    """The `loaded` position if it is one in the same data, and otherwise a new epoch's."""
    order = "shuffled" if shuffle and batches.arrays else "in order"
    layout = f"{batches.layout}, {order}, on {ranks.count} rank(s)"
    if loaded and loaded.layout != layout:
        message = f"a new epoch starts: the checkpoint's had {loaded.layout}, but this has {layout}"
        warnings.warn(message, PopartWarning, stacklevel=3)
    return loaded if loaded and loaded.layout == layout else Position(layout, steps)


def remaining(
    batches: Batches, position: Position, seed: int | None, ranks: Ranks
) -> Iterator[Portion]:
    """The rest of an epoch, which is shuffled if there is a `seed`."""
    # Seeded by the step count, so that a resumed run goes on as the original would.
    shuffler = None if seed is None else np.random.default_rng([seed, position.first_step])
    return islice(_in_step(batches.epoch(shuffler), ranks), position.steps, None)


def _in_step(portions: Iterator[Portion], ranks: Ranks) -> Iterator[Portion]:
    """This rank's batch for each step of an epoch, with the number of examples on all ranks.

    Ranks that were given the same data take its batches in turn. One that has run out goes on
    with nothing but filler, for as long as any other has a batch.
    """
    if ranks.count == 1:
        yield from portions
        return
    first = next(portions)
    digest = np.array([zlib.crc32(x.tobytes()) for _, x in sorted(first.batch.items())]).sum()
    own: Iterator[Portion] = chain([first], portions)
    if (ranks.gather(np.array(digest)) == digest).all():
        own = islice(own, ranks.index, None, ranks.count)
    while True:
        portion = next(own, Portion(first.batch, 0, 0))
        if not (examples := int(ranks.gather(np.array(portion.examples)).sum())):
            return
        yield portion._replace(examples=examples)
