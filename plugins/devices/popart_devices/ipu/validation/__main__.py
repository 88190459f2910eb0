"""Prints predicted beside measured, and fails if the held-out rows miss a target."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from dataclasses import replace
from math import log2
from pathlib import Path
from statistics import median

from popart_devices.ipu.prediction import largest
from popart_devices.ipu.validation.scoring import TARGETS, Row, calibrate, read_rows
from popart_devices.ipu.validation.workloads import FIT, workload


def score(ratios: Mapping[Row, float]) -> bool:
    is_met = True
    for family, (most_median, most_factor) in TARGETS.items():
        for label, is_even in (("even", True), ("odd", False)):
            found = {
                x.id: y for x, y in ratios.items() if (x.family, x.is_even) == (family, is_even)
            }
            if not found:
                continue
            error = median(abs(ratio - 1) for ratio in found.values())
            factor, worst = max((max(ratio, 1 / ratio), id) for id, ratio in found.items())
            meets = error <= most_median and factor <= most_factor
            is_met &= meets or is_even
            print(
                f"{family}, {len(found)} {label} rows: median error {error:.1%}, worst factor "
                f"{factor:.2f} ({worst})" + ("" if is_even else ": met" if meets else ": MISSED")
            )
    return is_met


def _score_fit(row: Row, rows: list[Row]) -> bool:
    """A matmul has to fit. The largest batch has to be within twice the largest that ran."""
    if row.measured:
        return bool(row.predict())
    stem = row.id.rpartition("-b")[0]
    ran = max(int(x.id.rpartition("-b")[2]) for x in rows if f"fit-{x.id}".startswith(f"{stem}-b"))

    def fits(batch: int) -> bool:
        return bool(replace(row, workload=workload(f"{stem}-b{batch}")).predict())

    # Plans change with the batch, so one beyond the first that fails may fit again.
    batch, fits_beyond = largest(fits), fits(2 * ran + 1)
    meets = ran / 2 <= batch <= 2 * ran and not fits_beyond
    found = f"largest batch {batch}" + f" (but {2 * ran + 1} fits too)" * fits_beyond
    print(f"{stem}: {found}, measured {ran}: {'met' if meets else 'MISSED'}")
    return meets


def _plot(ratios: Mapping[Row, float]) -> str:
    parts = ['<rect width="900" height="330" fill="white"/>']
    for ratio in (0.5, 0.7, 1, 1.4, 2, 4):
        y = 215 - 75 * log2(ratio)
        parts.append(f'<path d="M50 {y:.0f}h840" stroke="{"#333" if ratio == 1 else "#ddd"}"/>')
        parts.append(f'<text x="15" y="{y + 4:.0f}">{ratio}</text>')
    scored = [(x, y) for family in TARGETS for x, y in ratios.items() if x.family == family]
    colours, family = dict(zip(TARGETS, ("#2a8f6a", "#3b74b8", "#c8741a"), strict=True)), ""
    for index, (row, ratio) in enumerate(scored):
        x, colour = 60 + 820 * index / len(scored), colours[row.family]
        if row.family != family:
            family = row.family
            parts.append(f'<text x="{x:.0f}" y="320" fill="{colour}">{family}</text>')
        paint = f'stroke="{colour}" fill="{"white" if row.is_even else colour}"'
        place = f'cx="{x:.0f}" cy="{215 - 75 * log2(ratio):.0f}" r="3.5"'
        parts.append(f"<circle {place} {paint}><title>{row.id}</title></circle>")
    parts.append('<text x="50" y="18">Predicted over measured speed. Odd rows are filled.</text>')
    head = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 330" font-family="sans-serif"'
    return "\n".join([f'<svg {head} font-size="13">', *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="write an SVG of the scored rows")
    parser.add_argument("--calibrate", action="store_true", help="print fitted constants, and stop")
    parser.add_argument("prefixes", nargs="*", help="only the rows whose ids start with these")
    arguments, everything = parser.parse_args(), read_rows()
    if arguments.calibrate:
        print(calibrate(everything))
        return 0
    rows = [x for x in everything if x.id.startswith(tuple(arguments.prefixes or [""]))]
    ratios = {}
    print(f"{'':28}{'measured':>12}{'predicted':>12}{'ratio':>7}")
    for row in rows:
        figures = " " * 19
        if row.workload:
            figures = f"{(predicted := row.predict()):>12.6g}{'':7}"
            if row.family != FIT:
                ratios[row] = predicted / row.measured
                figures = f"{figures[:12]}{ratios[row]:>7.2f}"
        parity = f", {'even' if row.is_even else 'odd'}" if row.family in TARGETS else ""
        print(f"{row.id:28}{row.measured:>12.6g}{figures}  {row.unit:10} {row.family}{parity}")
    if arguments.plot:
        arguments.plot.write_text(_plot(ratios))
    print()
    return int(
        not all([score(ratios), *(_score_fit(x, everything) for x in rows if x.family == FIT)])
    )


if __name__ == "__main__":
    sys.exit(main())
