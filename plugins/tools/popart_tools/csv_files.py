"""Reads a CSV file as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from popart.plugin import NDArray, PopartError, not_found, quoted

# The comma comes last, because it may also be a decimal mark.
_DELIMITERS = "\t", ";", "|", ","
_ROWS_SAMPLED = 200
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MARKS = {".": "point", ",": "comma"}

Row = tuple[int, list[str]]


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def _number(cell: str, decimal: str) -> float | None:
    if "_" in cell or (decimal == "," and "." in cell):
        return None
    try:
        value = float(cell.replace(decimal, "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _is_number(cell: str) -> bool:
    """In anybody's notation."""
    return _number(re.sub(r"[.,'\s]", "", cell), ".") is not None


class Table:
    """The header is the first row that is as wide as the data, and that holds the `required` names.

    Rows are numbered as a spreadsheet shows them.
    """

    def __init__(
        self, data: bytes, required: Sequence[str] = (), decimal: str | None = None
    ) -> None:
        self._data, self._decimal = data, decimal
        headers = {each: self._candidates(each) for each in _DELIMITERS}
        found = [(each, row) for each, rows in headers.items() for row in rows]
        if not found:
            raise PopartError("needs a header row and at least one example, got an empty file")
        wanted = set(map(folded, required))
        fitting = (each for each in found if wanted <= set(map(folded, each[1][1])))
        self._delimiter, (self._header_row, self.columns) = next(fitting, found[0])
        if all(_is_number(name) for name in self.columns) and not (
            wanted and wanted <= {*self.columns}
        ):
            raise PopartError(f"needs a header row, but row {self._header_row} holds numbers")
        self._places = {folded(name): place for place, name in enumerate(self.columns) if name}
        for name, count in Counter(map(folded, filter(None, self.columns))).items():
            if count > 1:
                raise PopartError(f"the header in row {self._header_row} has {name!r} twice")

    def _read(self, delimiter: str, strict: bool) -> Iterator[Row]:
        """The rows that are not blank, less the empty cells at their ends."""
        text = io.TextIOWrapper(io.BytesIO(self._data), "utf-8-sig", newline="")
        reader, number = (
            csv.reader(text, delimiter=delimiter, strict=strict, skipinitialspace=True),
            0,
        )
        try:
            for number, row in enumerate(reader, 1):
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield number, cells
        except UnicodeDecodeError:
            raise PopartError(
                'is not UTF-8 text; in a spreadsheet, save it as "CSV UTF-8"'
            ) from None
        except csv.Error as error:
            raise PopartError(
                f"row {number + 1} has a stray quote or is damaged: {error}"
            ) from None

    def _candidates(self, delimiter: str) -> list[Row]:
        rows = list(islice(self._read(delimiter, strict=False), _ROWS_SAMPLED))
        widths = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)
        if not widths or (widths[0][0] == 1 and delimiter != ","):
            return []
        return [row for row in rows if len(row[1]) >= widths[0][0]]

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._places

    def spelling(self, name: str) -> str:
        """A column's name as the header has it."""
        if name not in self:
            error = not_found("column", name, filter(None, self.columns))
            raise PopartError(f"{error} (the header seems to be row {self._header_row})")
        return self.columns[self._places[folded(name)]]

    def _cells(self, names: Sequence[str]) -> Iterator[Row]:
        places = [self._places[folded(self.spelling(name))] for name in names]
        # A first column with no name is the row index that pandas and R write.
        unnamed = [place for place, name in enumerate(self.columns) if place and not name]
        width, is_empty = len(self.columns), True
        for number, cells in self._read(self._delimiter, strict=True):
            if number <= self._header_row:
                continue
            cells += [""] * (width - len(cells))
            for place in (*unnamed, *range(width, len(cells))):
                if cells[place]:
                    raise PopartError(
                        f"row {number} has {cells[place]!r} in column {place + 1}, which has no "
                        f"name in the header, row {self._header_row}; is a {self._delimiter!r} "
                        "in a cell without quotes?"
                    )
            chosen, is_empty = [cells[place] for place in places], False
            if not all(chosen):
                raise PopartError(f"row {number}, column {names[chosen.index('')]!r} is empty")
            yield number, chosen
        if is_empty:
            raise PopartError(f"has no example below its header, row {self._header_row}")

    def _decimal_mark(self, names: Sequence[str]) -> str:
        doubtful = None
        for number, cells in () if self._decimal else self._cells(names):
            for name, cell in zip(names, cells, strict=True):
                for mark in (x for x in _MARKS if x in cell and _number(cell, x) is not None):
                    is_usual = mark == "." and self._delimiter != ";"
                    if is_usual or not _MAY_BE_THOUSANDS.fullmatch(cell):
                        self._decimal = mark
                        return mark
                    doubtful = doubtful or f"row {number}, column {name!r}: in {cell!r}"
        if doubtful:
            raise PopartError(
                f"{doubtful}, the mark may stand before decimals or thousands; "
                "if it is decimals, say so with --decimal"
            )
        return self._decimal or "."

    def numbers(self, names: Sequence[str]) -> NDArray:
        """These columns as float64, with a row for each example."""
        decimal, values = self._decimal_mark(names), array("d")
        for number, cells in self._cells(names):
            for name, cell in zip(names, cells, strict=True):
                if (value := _number(cell, decimal)) is None:
                    plain = f"a number with a decimal {_MARKS[decimal]} and no other mark"
                    needed = plain if _is_number(cell) else "a finite number"
                    raise PopartError(f"row {number}, column {name!r} needs {needed}, got {cell!r}")
                values.append(value)
        return np.frombuffer(values).reshape(-1, len(names))

    def texts(self, name: str) -> list[str] | None:
        """A column of names, or None if it is mostly numbers."""
        texts, numeric, spellings = [], 0, dict[str, str]()
        for number, (cell,) in self._cells([name]):
            text = unicodedata.normalize("NFC", cell)
            numeric += _is_number(text)
            if (other := spellings.setdefault(folded(text), text)) != text:
                raise PopartError(
                    f"row {number}, column {name!r}: {quoted([text, other])} differ only in "
                    "letter case or spaces; spell each class in one way"
                )
            texts.append(other)
        return None if 2 * numeric > len(texts) else texts
