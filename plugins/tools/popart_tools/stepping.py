"""Runs a trainer's updates, with the plan that suits each batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from popart.plugin import (
    MEAN_LOSS,
    Anchor,
    NDArray,
    Plan,
    PopartError,
    Session,
    Specialisation,
    TensorType,
    convert,
    input_types,
)
from popart_tools.batches import (
    Batch,
    as_batch,
    count_examples,
    fixed_batch_size,
    leading_size,
    require_examples_first,
    take_rows,
)
from popart_tools.objective import EXAMPLES, LOSS, SHARE, Objective


class Stepper:
    """A batch runs whole if it can, and is otherwise cut into micro-batches."""

    def __init__(self, session: Session, objective: Objective, template: Plan) -> None:
        """`template` is the plan for training, less its anchors and its loss."""
        self._session, self._objective, self._template = session, objective, template
        self._fixed = fixed_batch_size(session.model)
        self._is_split = template.parts > 1
        self._leading = next((name for name, x in session.model.inputs.items() if x.shape), "")
        self._plan = lru_cache(maxsize=None)(self._make_plan)
        self._compiled = lru_cache(maxsize=32)(self._compile)
        self.usual_plan = self._plan(None, template.micro_batches)

    def _make_plan(self, rows: int | None, micro_batches: int) -> Plan:
        """For updates in which one micro-batch has only `rows` examples."""
        plan = replace(self._template, loss=LOSS)
        if micro_batches != plan.micro_batches:
            plan = replace(plan, options={**plan.options, "accumulationFactor": micro_batches})
        if plan.parts == 1:
            add = partial(self._objective.add, rows=rows)
            return replace(plan, anchors={LOSS: Anchor()}, extend=add)
        add_part = partial(self._objective.add_for_part, rows=rows)
        return replace(plan, anchors={MEAN_LOSS: Anchor("Final")}, extend=add_part, share=SHARE)

    def _compile(
        self, rows: int | None, micro_batches: int, types: Iterable[tuple[str, TensorType]]
    ) -> Specialisation:
        examples = {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in types}
        checked = input_types(self._session.model.inputs, examples, self._objective.extra(examples))
        compiled = self._session.specialise(self._plan(rows, micro_batches), checked)
        if compiled.refusal:
            raise PopartError("micro-batches need fixed shapes, but the model's depend on its data")
        return compiled

    def step(self, batch: Batch, rows: int | None) -> float:
        """Update the weights, and return the mean loss. After `rows` examples comes filler."""
        if self._is_split or (self._fixed and self._has_another_size(batch)):
            return self._step_in_parts(as_batch(self._objective.feeds(batch)[0]), rows)
        plan = self._plan(rows, 1) if rows else self.usual_plan
        loss: float = self._session.run(plan, *self._objective.feeds(batch))[LOSS].item()
        return loss

    def _has_another_size(self, batch: Batch) -> bool:
        try:
            return len(batch[self._leading]) != self._fixed
        except (KeyError, TypeError):  # The session says what is wrong with such a batch.
            return False

    def _step_in_parts(self, arrays: dict[str, NDArray], rows: int | None) -> float:
        micro_batches, replicas = self._template.micro_batches, self._template.replicas
        length = leading_size(self._session.model.inputs, arrays)
        rows = length if rows is None else rows
        if self._fixed:
            # A model with a fixed batch size takes a larger batch by accumulation.
            micro_batches = max(micro_batches, -(-length // (self._fixed * replicas)))
        count = micro_batches * replicas
        size = self._fixed or -(-length // count)
        if count > 1 or length != size:
            require_examples_first(self._session.model)
            count_examples(arrays)
        if length < size * count:
            arrays = take_rows(arrays, np.arange(size * count) % length)
        if count == 1:
            return self._step_whole(arrays, rows, rows if 0 < rows < size else None)
        types = tuple(
            (name, TensorType((size, *x.shape[1:]) if x.ndim else (), x.dtype))
            for name, x in arrays.items()
        )
        compiled = self._compiled(rows % size or None, micro_batches, types)
        arrays[EXAMPLES] = np.clip(rows - size * np.arange(count), 0, size)
        inputs: list[NDArray] = []
        for name, (shape, dtype) in compiled.input_types.items():
            data = arrays[name] if arrays[name].ndim else arrays[name].repeat(count)
            inputs.append(convert(name, data, dtype).reshape(shape))
        loss = np.empty(*compiled.anchor_types[MEAN_LOSS])
        compiled.run(inputs, [loss])
        return float(loss.flat[0])

    def _step_whole(self, arrays: dict[str, NDArray], examples: int, rows: int | None) -> float:
        extra = list(self._objective.extra(arrays))
        if self._is_split:  # Among ranks.
            arrays, extra = arrays | {EXAMPLES: np.array(examples, np.int32)}, [*extra, EXAMPLES]
        (loss,) = self._session.run(self._plan(rows, 1), arrays, extra).values()
        return float(loss)
