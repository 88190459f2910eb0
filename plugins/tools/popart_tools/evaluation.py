"""Runs a model that is being trained in inference mode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np

from popart.plugin import RESERVED_PREFIXES, Anchor, NDArray, Plan, PopartError, Session, blame
from popart_tools.batches import Batches, example_axis, leading_size
from popart_tools.model import values_plan
from popart_tools.objective import COUNTED, LOSS, Objective

_RANDOM_STATE = RESERVED_PREFIXES["RandomSeed"]


@contextmanager
def _unnoticed(session: Session) -> Iterator[None]:
    """Training draws the same random numbers, however often it is watched."""
    random_state = session.read(_RANDOM_STATE)
    try:
        yield
    finally:
        session.write({_RANDOM_STATE: random_state})


class Evaluator:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._plan = lru_cache(maxsize=None)(self._make_plan)

    def _make_plan(self, rows: int | None) -> Plan:
        counts = (name for pair in self._objective.accuracies.values() for name in pair)
        anchors = dict.fromkeys([LOSS, *counts], Anchor())
        return Plan(anchors, extend=partial(self._objective.add, rows=rows), inference_mode=True)

    def __call__(self, session: Session, batches: Batches) -> dict[str, float]:
        loss, total, counts = 0.0, 0, Counter[str]()
        with _unnoticed(session):
            for batch, length, rows in batches.epoch():
                results = session.run(self._plan(rows), *self._objective.feeds(batch))
                weight = results[COUNTED].item() if COUNTED in results else length
                loss, total = loss + results.pop(LOSS).item() * weight, total + weight
                counts.update({name: count.item() for name, count in results.items()})
        accuracies = self._objective.accuracies
        if not all(counts[counted] for _, counted in accuracies.values()):
            raise PopartError("needs at least one label that is not ignored, got none")
        shares = {name: counts[right] / counts[all_] for name, (right, all_) in accuracies.items()}
        return {"loss": loss / total, **shares}


def predict(session: Session, batches: Batches, outputs: Sequence[str]) -> dict[str, NDArray]:
    """These tensors for every example. What is not an input of the model is left out."""
    plan, model = values_plan(tuple(outputs)), session.model
    results, counts = [], []
    with _unnoticed(session):
        for batch, _, rows in batches.epoch():
            inputs = {
                k: x for k, x in batch.items() if k in model.inputs | model.inputs_with_defaults
            }
            results.append(session.run(plan, inputs))
            counts.append((leading_size(model.inputs, batch), rows))
    with blame("cannot join the outputs of the batches"):
        return {
            name: _join(name, [each[name] for each in results], counts) for name in plan.anchors
        }


def _join(name: str, parts: list[NDArray], counts: list[tuple[int, int | None]]) -> NDArray:
    """`counts` has each batch's size and, if it ends in filler, its number of examples."""
    if not parts[0].ndim:
        return np.stack(parts)
    if counts == [(counts[0][0], None)]:
        return parts[0]
    pairs = list(zip(parts, counts, strict=True))
    axis = example_axis(name, [(x.shape, size) for x, (size, _) in pairs])
    return np.concatenate([x[(*[slice(None)] * axis, slice(rows))] for x, (_, rows) in pairs], axis)
