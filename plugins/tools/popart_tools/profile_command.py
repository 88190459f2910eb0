"""`popart profile`. It imports what it needs when it runs, so that help is instant."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from popart.plugin import Graph, OnnxModel, Plan, TensorType

_LOSS = "StandInLoss___"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="an .onnx file")
    add("--chip", default="bow", help="gc2, gc200, bow (the default) or c600")
    add("--ipus", metavar="N", type=int, default=1, help="pipeline over this many; default: 1")
    add("--batch-size", metavar="N", type=int, help="of a micro-batch; default: the model's, or 1")
    add("--size", metavar="AXIS=N", action="append", default=[], help="such as sequence=128")
    add("--train", action="store_true", help="profile training, and not inference")
    add("--loss", metavar="TENSOR", help="default: the mean square of the outputs")
    add("--optimizer", metavar="NAME", default="adamw", help="default: adamw")
    add("--micro-batches", metavar="N", type=int, help="in a step; default: 1, or 8 for each IPU")
    add("--recompute", action="store_true", help="keep fewer activations, to save memory")
    add("--partials", choices=["float", "half"], default="float", help="the type of running sums")
    add("--memory-proportion", metavar="SHARE", default="0.6", help="for one op's temporaries")
    add("--largest-batch", action="store_true", help="also find the largest batch that fits")
    add("--json", action="store_true", help="print JSON")
    add("--html", metavar="FILE", type=Path, help="write the full report")
    add("--trace", metavar="FILE", type=Path, help="write a trace for Perfetto")


def run(arguments: Namespace) -> None:
    from popart.plugin import PopartError, Session, registry

    for path in filter(None, (arguments.html, arguments.trace)):
        if path.resolve() == arguments.model.resolve():
            raise PopartError(f"a report needs a file of its own, got the model {str(path)!r}")
    if arguments.recompute and not (arguments.train or arguments.loss):
        raise PopartError("--recompute needs --train")
    device = registry.device("ipu", chip=arguments.chip, numIPUs=arguments.ipus)
    session = Session(arguments.model, device)
    plan = _plan(arguments, session.model)

    def build(batch: int | None) -> Graph:
        return session.specialise(plan, _input_types(session.model, batch, arguments.size)).graph

    profile = device.profile(build(arguments.batch_size), plan, build)
    largest = {"largest_batch": profile.largest_batch()} if arguments.largest_batch else {}
    if arguments.html:
        profile.save_html(arguments.html)
    if arguments.trace:
        profile.save_trace(arguments.trace)
    if arguments.json:
        print(json.dumps(profile.as_dict() | largest, indent=2))
    else:
        print(
            profile, *(f"The largest batch that fits is {x}." for x in largest.values()), sep="\n"
        )


profile = run  # The command line calls the function that has the command's name.


def _plan(arguments: Namespace, model: OnnxModel) -> Plan:
    import popart
    from popart.plugin import Anchor, Plan
    from popart_tools.batches import whole_number
    from popart_tools.optimizers import choose_optimizer

    options, pipelined = popart.SessionOptions(), arguments.ipus > 1
    options.matmulOptions = options.convolutionOptions = {
        "partialsType": arguments.partials,
        "availableMemoryProportion": arguments.memory_proportion,
    }
    if pipelined:
        options.enablePipelining, options.virtualGraphMode = True, popart.VirtualGraphMode.Auto
    default = 8 * arguments.ipus if pipelined else 1
    given = arguments.micro_batches
    count = whole_number("--micro-batches", default if given is None else given, 1)
    if not (arguments.train or arguments.loss):
        anchors = dict.fromkeys(model.outputs, Anchor())
        return Plan(anchors, count, options=vars(options), ipus=arguments.ipus, inference_mode=True)
    options.enableGradientAccumulation, options.accumulationFactor = count > 1, count
    if arguments.recompute:
        kinds = popart.RecomputationType
        options.autoRecomputation = kinds.Pipeline if pipelined else kinds.Standard
    loss, optimizer = arguments.loss or _LOSS, choose_optimizer(arguments.optimizer, None, {})
    plan = Plan(
        {loss: Anchor()}, loss=loss, optimizer=optimizer, options=vars(options), ipus=arguments.ipus
    )
    return plan if arguments.loss else replace(plan, extend=lambda x: _add_loss(x, model))


def _add_loss(graph: Graph, model: OnnxModel) -> None:
    """It costs about what a real loss would, and needs no labels."""
    from popart.plugin import FLOAT32, PopartError, is_float

    outputs = [x for x in map(graph.tensor, model.outputs) if is_float(x.dtype)]
    if not outputs:
        raise PopartError("training needs a floating-point output or --loss, got neither")
    graph.apply(
        "Loss",
        lambda first, *others: sum(
            ((x * x).mean().astype(FLOAT32) for x in others), (first * first).mean().astype(FLOAT32)
        ),
        outputs,
        outputs=[_LOSS],
    )


def _input_types(model: OnnxModel, batch: int | None, given: list[str]) -> dict[str, TensorType]:
    from popart.plugin import PopartError, TensorType, not_found
    from popart_tools.batches import whole_number

    symbols = {x for each in model.inputs.values() for x in each.shape or () if isinstance(x, str)}
    sizes: dict[object, int] = {}
    for symbol, _, number in (each.rpartition("=") for each in given):
        if not symbol or not number.isdecimal():
            raise PopartError(f"--size needs AXIS=N, got {given}")
        if symbol not in symbols:
            raise not_found("axis", symbol, symbols)
        sizes[symbol] = int(number)
    types = {}
    for name, (declared, dtype) in model.inputs.items():
        if declared is None:
            raise PopartError(f"input {name!r} needs a shape in the model, and has none")
        shape = [x if isinstance(x, int) else sizes.get(x, -1) for x in declared]
        if shape and (batch is not None or shape[0] < 0):
            shape[0] = whole_number("--batch-size", 1 if batch is None else batch, 1)
        if -1 in shape:
            axis = declared[shape.index(-1)]
            raise PopartError(f"input {name!r} has an open axis {axis!r}; give --size AXIS=N")
        types[name] = TensorType(tuple(shape), dtype)
    return types
