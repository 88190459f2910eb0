"""The measurements, their split into fitted and held-out rows, and the fit."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from math import log

from popart_devices.ipu.chips import CHIPS, Overheads
from popart_devices.ipu.validation.workloads import KERNEL, MATMUL, MODEL, Workload, workload

# For each scored family, the greatest median error and the greatest factor.
TARGETS = {KERNEL: (0.05, 1.05), MATMUL: (0.10, 1.6), MODEL: (0.30, 2.0)}
# The constants that are fitted, and where the search starts.
_FITTED = {"half_pass": 210, "float_pass": 210, "setup": 600, "exchange_efficiency": 1}


@dataclass(frozen=True)
class Row:
    id: str
    chip: str
    measured: float
    unit: str
    workload: Workload | None
    is_even: bool
    """Counting from 1 within its family. Only even rows may be fitted."""

    @property
    def family(self) -> str:
        return self.workload.family if self.workload else "not rebuilt"

    def predict(self, overheads: Overheads | None = None) -> float:
        assert self.workload is not None
        chip = CHIPS[self.chip]
        return self.workload.predict(replace(chip, overheads=overheads or chip.overheads))


def read_rows() -> list[Row]:
    lines = (files(__package__) / "measurements.tsv").read_text("utf-8").splitlines()
    rows, counts = [], Counter[str]()
    for each in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
        id = each["id"]
        row = Row(id, each["chip"], float(each["value"]), each["unit"], workload(id), False)
        counts[row.family] += 1
        rows.append(replace(row, is_even=counts[row.family] % 2 == 0))
    return rows


def calibrate(rows: Iterable[Row]) -> Overheads:
    """Least squares of the log ratios of the even kernel and matmul rows, a constant at a time."""
    fitted = [x for x in rows if x.is_even and x.family in (KERNEL, MATMUL)]

    def loss(overheads: Overheads) -> float:
        # Each row counts in units of its family's target.
        errors = (log(x.predict(overheads) / x.measured) / TARGETS[x.family][0] for x in fitted)
        return sum(error**2 for error in errors)

    best = Overheads(**_FITTED)
    for step in (1.2, 1.2, 1.1, 1.1, 1.04, 1.04):
        for name in _FITTED:
            values: Sequence[float] = [asdict(best)[name] * x for x in (1, step, 1 / step)]
            trials = (replace(best, **{name: value}) for value in values)
            best = min((x for x in trials if x.exchange_efficiency <= 1), key=loss)
    return best
