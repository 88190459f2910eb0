"""Deals data out among ranks, and cuts a rank's batch into micro-batches."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, islice

import numpy as np

from popart.plugin import (
    MEAN_LOSS,
    NDArray,
    Plan,
    PopartError,
    Ranks,
    Session,
    Specialisation,
    TensorType,
    convert,
    input_types,
)
from popart_tools.batches import (
    Batch,
    Portion,
    as_batch,
    count_examples,
    fixed_batch_size,
    leading_size,
    take_rows,
)
from popart_tools.objective import EXAMPLES, Objective


def in_step(portions: Iterator[Portion], ranks: Ranks) -> Iterator[Portion]:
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


class Splitter:
    """Runs updates that average over micro-batches, replicas or ranks."""

    def __init__(
        self, session: Session, objective: Objective, plan_for: Callable[[int | None], Plan]
    ) -> None:
        """`plan_for(rows)` is for updates in which one micro-batch has only `rows` examples."""
        self._session, self._objective, self._plan_for = session, objective, plan_for
        self._count = plan_for(None).micro_batches * plan_for(None).replicas
        self._fixed = fixed_batch_size(session.model)
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def _compile(self, rows: int | None, *types: tuple[str, TensorType]) -> Specialisation:
        examples = {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in types}
        declared = self._session.model.inputs
        checked = input_types(declared, examples, self._objective.extra(examples))
        compiled = self._session.specialise(self._plan_for(rows), checked)
        if compiled.refusal:
            raise PopartError("micro-batches need fixed shapes, but the model's depend on its data")
        return compiled

    def step(self, batch: Batch, rows: int | None) -> float:
        """Update the weights, and return the mean loss. After `rows` examples comes filler."""
        arrays = as_batch(self._objective.feeds(batch)[0])
        if self._count == 1:
            return self._step_whole(arrays, rows)
        length = count_examples(arrays)
        size = self._fixed or -(-length // self._count)
        if length > size * self._count:
            raise PopartError(
                f"{self._count} micro-batch(es) of the model's {size} examples hold "
                f"{size * self._count}, got {length}"
            )
        if length < size * self._count:
            arrays = take_rows(arrays, np.arange(size * self._count) % length)
        rows = length if rows is None else rows
        types = (
            (name, TensorType((size, *x.shape[1:]) if x.ndim else (), x.dtype))
            for name, x in arrays.items()
        )
        compiled = self._compiled(rows % size or None, *types)
        arrays[EXAMPLES] = np.clip(rows - size * np.arange(self._count), 0, size)
        inputs: list[NDArray] = []
        for name, (shape, dtype) in compiled.input_types.items():
            data = arrays[name] if arrays[name].ndim else arrays[name].repeat(self._count)
            inputs.append(convert(name, data, dtype).reshape(shape))
        loss = np.empty(*compiled.anchor_types[MEAN_LOSS])
        compiled.run(inputs, [loss])
        return float(loss.flat[0])

    def _step_whole(self, arrays: dict[str, NDArray], rows: int | None) -> float:
        count = leading_size(self._session.model.inputs, arrays) if rows is None else rows
        extra = [*self._objective.extra(arrays), EXAMPLES]
        fed = arrays | {EXAMPLES: np.array(count, np.int32)}
        return float(self._session.run(self._plan_for(rows or None), fed, extra)[MEAN_LOSS])
