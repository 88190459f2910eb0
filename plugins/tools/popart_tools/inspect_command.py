"""`popart inspect`."""

from __future__ import annotations

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from popart.array import Array
from popart.plugin import FLOAT32, Graph, OnnxModel, PopartError, Session, is_float, quoted
from popart_tools.batches import smallest_types
from popart_tools.inspection import inspect_model
from popart_tools.lora import adapt
from popart_tools.selection import Selection, Selector
from popart_tools.terminal import as_json, printable, say
from popart_tools.train_command import lora_of

# For a model that pools or strides along a symbolic axis, and so has no graph at size 1.
_AMPLE_SIZE = 64
_NAMES_SHOWN = 3


def run(arguments: Namespace) -> None:
    model = OnnxModel.load(arguments.model)
    inspection, adapters = inspect_model(model), list[str]()
    if lora := lora_of(arguments):
        adapted = adapt(model, lora, 0, arguments.train, arguments.freeze)
        model, adapters = adapted.model, adapted.factors
    selector = Selector(model, arguments.train, arguments.freeze, adapters)
    try:
        selection, obstacle = _select(_import(model), model, selector), None
    except PopartError as error:
        selection, obstacle = Selection({}, {}), str(error)
    if arguments.json:
        say(as_json(asdict(inspection) | asdict(selection) | {"cannot_train": obstacle}))
        return
    say(inspection)
    if obstacle:
        say(f"cannot train\n  {printable(obstacle)}")
    for title, group in {"would train": selection.trained, "would not": selection.frozen}.items():
        if group:
            count = sum(model.initializers[name].size for name in group)
            heading = f"{title}: {len(group)} tensors, {count:,} parameters"
            say("\n  ".join([heading, *_by_reason(group, arguments.verbose)]))


def _import(model: OnnxModel) -> Graph:
    session = Session(model, "reference")
    try:
        return session.import_graph(smallest_types(model))
    except PopartError:
        return session.import_graph(smallest_types(model, _AMPLE_SIZE))


def _select(graph: Graph, model: OnnxModel, selector: Selector) -> Selection:
    """For a loss that reads every floating-point output."""

    def total(*outputs: Array) -> Array:
        sums = [y.sum().astype(FLOAT32) for y in outputs]
        return sum(sums[1:], sums[0])

    tensors = [graph.tensors[name] for name in model.outputs if name in graph.tensors]
    if not (outputs := [value for value in tensors if is_float(value.dtype)]):
        raise PopartError("no output is a floating-point tensor, so a loss has to name another")
    return selector.select(graph, graph.apply("Loss", total, outputs))[0]


def _by_reason(group: Mapping[str, str], verbose: bool) -> Iterator[str]:
    reasons = defaultdict(list)
    for name, reason in group.items():
        reasons[reason].append(name)
    for reason, names in reasons.items():
        if verbose:
            yield from (f"{name!r}: {reason}" for name in names)
        else:
            more = len(names) - _NAMES_SHOWN
            rest = f" and {more} more (-v lists them)" if more > 0 else ""
            yield f"{reason}: {quoted(names[:_NAMES_SHOWN])}{rest}"
