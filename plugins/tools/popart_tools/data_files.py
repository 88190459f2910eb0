"""Reads training data from files."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from popart.plugin import NDArray, PopartError, as_array, blame
from popart_tools.batches import count_examples, take_rows
from popart_tools.csv_files import Table


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt")


def read_table(path: Path, required: Sequence[str], decimal: str | None) -> Table:
    try:
        return Table(path.read_bytes(), required, decimal)
    except OSError as error:
        raise PopartError(f"cannot be read: {error.strerror}") from None


def read_arrays(path: Path) -> dict[str, NDArray]:
    """The arrays of an .npz file. Nothing is unpickled, so a file cannot run code."""
    with blame(repr(str(path))):
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: _read(archive, name) for name in archive}
        except OSError as error:
            raise PopartError(f"cannot be read: {error.strerror}") from None
        except zipfile.BadZipFile:
            raise PopartError(
                "not an .npz file, or a damaged one; numpy.savez writes such files, "
                "and a table's name ends in .csv"
            ) from None


def _read(archive: np.lib.npyio.NpzFile, name: str) -> NDArray:
    try:
        return as_array(name, archive[name])
    except ValueError as error:
        raise PopartError(f"{name!r} needs a plain array of numbers: {error}") from None


def hold_out(
    arrays: dict[str, NDArray], fraction: float, seed: int
) -> tuple[dict[str, NDArray], dict[str, NDArray]]:
    """The rest, and a share of the examples. It is drawn at random, as files are often sorted."""
    examples = count_examples(arrays)
    count = round(examples * fraction) if 0 < fraction < 1 else 0
    if not 0 < count < examples:
        raise PopartError(
            f"the validation share must leave some of the {examples} examples on each side, "
            f"got {fraction}"
        )
    order = np.random.default_rng(seed).permutation(examples)
    return take_rows(arrays, order[count:]), take_rows(arrays, order[:count])
