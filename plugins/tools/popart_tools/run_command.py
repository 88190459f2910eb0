"""`popart run`."""

from __future__ import annotations

import csv
import io
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from popart.plugin import NDArray, OnnxModel, PopartError, Session, TensorType, blame, replacing
from popart_tools.batches import LABELS, Batches, fixed_batch_size, leading_size
from popart_tools.columns import Columns
from popart_tools.data_files import is_table, read_arrays, read_table
from popart_tools.destinations import check_destinations
from popart_tools.evaluation import predict
from popart_tools.model import values_plan
from popart_tools.terminal import as_json, say

_ROWS_AT_A_TIME = 256


def run(arguments: Namespace) -> None:
    destination = arguments.destination
    if destination and destination.suffix.lower() not in (".npz", ".csv"):
        raise PopartError(f"-o needs a name that ends in .npz or .csv, got {str(destination)!r}")
    check_destinations([destination], {"the data": arguments.data, "the model": arguments.model})
    session = Session(arguments.model, arguments.device)
    model, names = session.model, arguments.tensor or session.model.outputs
    columns = Columns.of(model)
    inputs = _read_inputs(arguments, model, columns)
    size = arguments.batch_size
    if size is None and is_table(arguments.data):
        size = _ROWS_AT_A_TIME
    # Unless told otherwise, arrays run whole: their first axis need not be one of examples.
    if size is None and fixed_batch_size(model) in (None, leading_size(model.inputs, inputs)):
        results = session.run(values_plan(tuple(names)), inputs)
    else:
        results = predict(session, Batches(model, inputs, size, 1), names)
    results = columns.named_classes(results, model) | results
    if destination:
        _write(destination, results)
    if arguments.json:
        say(as_json(results))
    elif destination:
        say(f"saved {str(destination)!r}")
    elif is_table(arguments.data):
        say(_as_csv(results).removesuffix("\n"))
    else:
        for name, result in results.items():
            kind = f" {TensorType.of(result)}" if isinstance(result, np.ndarray) else ""
            say(f"{name!r}:{kind}\n{result}")


def _read_inputs(arguments: Namespace, model: OnnxModel, columns: Columns) -> dict[str, NDArray]:
    if not is_table(arguments.data):
        if arguments.ignore or arguments.decimal:
            raise PopartError(f"--ignore and --decimal need a table, got {str(arguments.data)!r}")
        labels = {LABELS, *model.outputs}.difference(model.inputs)
        return {name: x for name, x in read_arrays(arguments.data).items() if name not in labels}
    with blame(repr(str(arguments.data))):
        table = read_table(arguments.data, columns.names, arguments.decimal)
        if not columns.features:
            columns.choose_features(model, table, arguments.ignore)
        elif needed := {*map(table.spelling, columns.names)} & {
            *map(table.spelling, arguments.ignore)
        }:
            raise PopartError(f"cannot ignore {min(needed)!r}, which the model was trained on")
        return columns.inputs(model, table)


def _require_arrays(results: Mapping[str, Any]) -> None:
    for name, result in results.items():
        if not isinstance(result, np.ndarray):
            raise PopartError(f"{name!r} is a sequence or an optional, which only --json can show")


def _as_csv(results: Mapping[str, NDArray]) -> str:
    _require_arrays(results)
    if len({x.shape[:1] for x in results.values()}) > 1 or not all(
        x.ndim for x in results.values()
    ):
        listed = ", ".join(f"{name!r}: {list(x.shape)}" for name, x in results.items())
        raise PopartError(f"a table needs a row of each result for each example, got {listed}")
    flat = {name: x.reshape(len(x), x[:1].size) for name, x in results.items()}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    widths = {name: x.shape[1] for name, x in flat.items()}
    writer.writerow(x if n == 1 else f"{x}_{i}" for x, n in widths.items() for i in range(n))
    writer.writerows(map(str, chain(*parts)) for parts in zip(*flat.values(), strict=True))
    return text.getvalue()


def _write(path: Path, results: Mapping[str, NDArray]) -> None:
    _require_arrays(results)
    with replacing(path) as file:
        if is_table(path):
            file.write(_as_csv(results).encode())
            return
        # `numpy.savez` would take an output named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, x in results.items():
                # NumPy's format has no place for Python's strings, nor for types such as bfloat16.
                plain = x.astype({"O": str, "V": np.float32}.get(x.dtype.kind, x.dtype), copy=False)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, plain, allow_pickle=False)
