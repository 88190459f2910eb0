"""How a table's columns feed a model. A tuned model remembers this in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from popart.plugin import DeclaredType, NDArray, OnnxModel, PopartError, not_found, quoted
from popart_tools.csv_files import Table, folded
from popart_tools.logits import REARRANGING

FORMAT_VERSION = 1
_METADATA_KEY = "popart.columns"


class Target(NamedTuple):
    """The labels that one loss reads."""

    key: str
    """Their name in a batch."""
    columns: Sequence[str]
    output: str
    loss: str


@dataclass
class Columns:
    features: dict[str, list[str]] = field(default_factory=dict)
    """For each input of the model, its columns in order."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """For an output whose labels were text, the name of each class."""

    @classmethod
    def of(cls, model: OnnxModel) -> Columns:
        stored = {each.key: each.value for each in model.proto.metadata_props}.get(_METADATA_KEY)
        if stored is None:
            return cls()
        try:
            found = json.loads(stored)
            if found["version"] != FORMAT_VERSION:
                raise ValueError(f"format version {found['version']!r}, not {FORMAT_VERSION}")
            parts = (found[key].items() for key in ("features", "classes"))
            return cls(*({key: list(map(str, names)) for key, names in x} for x in parts))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PopartError(
                f"cannot read the model's metadata {_METADATA_KEY!r}: {error}"
            ) from None

    def store(self, model: OnnxModel) -> None:
        entries = model.proto.metadata_props
        entry = next((x for x in entries if x.key == _METADATA_KEY), None)
        entry = entries.add(key=_METADATA_KEY) if entry is None else entry
        entry.value = json.dumps({"version": FORMAT_VERSION, **asdict(self)})

    @property
    def names(self) -> list[str]:
        return [name for columns in self.features.values() for name in columns]

    def choose_features(self, model: OnnxModel, table: Table, others: Sequence[str]) -> None:
        """Those that the model was trained on, or a column for each input, or all but `others`."""
        left_out = {folded(table.spelling(name)) for name in others}
        free = {folded(x): x for x in table.columns if x and folded(x) not in left_out}
        if self.features and all(folded(name) in free for name in self.names):
            return
        if len(model.inputs) == 1:
            self.features = {name: list(free.values()) for name in model.inputs}
            return
        for name in model.inputs:
            if folded(name) not in free:
                error = not_found("column", name, free.values())
                raise PopartError(f"each of a model's several inputs needs its own column: {error}")
        self.features = {name: [free[folded(name)]] for name in model.inputs}

    def inputs(self, model: OnnxModel, table: Table) -> dict[str, NDArray]:
        shapes = {x: _example_shape(x, model.inputs[x], at) for x, at in self.features.items()}
        ends = np.cumsum([len(columns) for columns in self.features.values()])
        parts = np.split(table.numbers(self.names), ends[:-1], axis=1)
        return {x: part.reshape(-1, *shapes[x]) for x, part in zip(shapes, parts, strict=True)}

    def labels(self, model: OnnxModel, table: Table, target: Target, learn: bool) -> NDArray:
        """With `learn`, names of classes that the model does not know start a new numbering."""
        name, *others = target.columns
        is_binary = target.loss == "binary_cross_entropy"
        is_choice = not others and (is_binary or target.loss == "cross_entropy")
        texts = table.texts(name) if is_choice else None
        if texts is None:
            if learn:
                self.classes.pop(target.output, None)
            numbers = table.numbers(target.columns)
            return numbers if others else numbers[:, 0]
        unknown = sorted({*texts}.difference(self.classes.get(target.output, ())))
        if unknown and not learn:
            raise PopartError(f"column {name!r} has {quoted(unknown[:5])}, which training has not")
        if unknown:
            self.classes[target.output] = classes = sorted({*texts})
            room = 2 if is_binary else _last_size(model, target.output)
            if room and len(classes) > room:
                raise PopartError(
                    f"column {name!r} has {len(classes)} classes, but {target.loss} of "
                    f"{target.output!r} tells only {room} apart: {quoted(classes[:12])}"
                )
        numbering = {text: number for number, text in enumerate(self.classes[target.output])}
        return np.array([numbering[text] for text in texts])

    def named_classes(self, results: Mapping[str, NDArray], model: OnnxModel) -> dict[str, NDArray]:
        """For each output whose classes have names, the likeliest one for each example."""
        named = {}
        for output in self.classes.keys() & results.keys():
            scores = results[output].reshape(len(results[output]), -1)
            classes = np.array(self.classes[output])
            if scores.shape[1] > 1:
                chosen = scores[:, : len(classes)].argmax(1)
            else:
                chosen = scores[:, 0] > (0.5 if _is_probability(model, output) else 0)
            named[f"{output}_class"] = classes.take(chosen.astype(int), mode="clip")
        return dict(sorted(named.items()))


def _is_probability(model: OnnxModel, output: str) -> bool:
    for node in reversed(model.proto.graph.node):
        if output in node.output:
            if node.op_type not in REARRANGING:
                return bool(node.op_type == "Sigmoid")
            output = node.input[0]
    return False


def _last_size(model: OnnxModel, output: str) -> int:
    """0 if the model does not declare it."""
    shapes = (x.type.tensor_type.shape.dim for x in model.proto.graph.output if x.name == output)
    return next((sizes[-1].dim_value for sizes in shapes if sizes), 0)


def _example_shape(name: str, declared: DeclaredType, columns: Sequence[str]) -> list[int]:
    sizes = [n if isinstance(n, int) else -1 for n in (declared.shape or (None, None))[1:]]
    known = prod(n for n in sizes if n >= 0)
    shape = [n if n >= 0 else len(columns) // max(known, 1) for n in sizes]
    if not columns or sizes.count(-1) > 1 or prod(shape) != len(columns):
        listed = quoted(columns[:12]) + (", ..." if len(columns) > 12 else "")
        raise PopartError(
            f"the input {name!r} needs {declared}, but there are {len(columns)} columns for it: "
            f"{listed or 'none'}; --ignore leaves a column out"
        )
    return shape
