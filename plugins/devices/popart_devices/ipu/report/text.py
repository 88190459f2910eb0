"""The summary for a terminal."""

from __future__ import annotations

from popart_devices.ipu.prediction import Prediction

UNBACKED = "No measurement of hardware backs"


def headline(profile: Prediction) -> str:
    replicas = profile.plan.replicas * profile.plan.ranks.count
    copies = f" in each of {replicas} replicas" if replicas > 1 else ""
    return (
        f"{profile.mapped.ipus} x {profile.chip.name}{copies}, simulated: {profile.verdict}; "
        f"{profile.cycles:,} cycles a step ({profile.seconds * 1e3:,.3f} ms)"
    )


def fullest_tile(profile: Prediction) -> str:
    ipu, tile = profile.fullest_tile
    return (
        f"tile {tile} of IPU {ipu} needs {profile.tile_memory[ipu, tile]:,} bytes "
        f"and has {profile.chip.tile_bytes:,}"
    )


def holdings(profile: Prediction) -> str:
    # `repr` keeps a name's control characters from the terminal.
    return "\n".join(f"{size:>14,}  {name!r}" for name, size in profile.largest_tensors())


def summary(profile: Prediction) -> str:
    lines = [headline(profile), "", "Bytes per tile         mean      fullest  always live"]
    for ipu, (tiles, always) in enumerate(
        zip(profile.tile_memory, profile.always_live, strict=True)
    ):
        lines.append(f"  IPU {ipu:<8}{tiles.mean():>13,.0f}{tiles.max():>13,}{always.max():>13,}")
    lines += ["", f"At its peak, {fullest_tile(profile)}:", holdings(profile), ""]
    lines.append(f"{'Cycles':<30}{'compute':>15}{'exchange':>15}{'sync':>15}")
    for each in profile.ops[:16]:
        name = repr(each.name)[1:-1] + ("" if each.measured else " *")
        lines.append(
            f"  {name:<28}{each.compute:>15,.0f}{each.exchange:>15,.0f}{each.sync:>15,.0f}"
        )
    if profile.bubble is not None:
        lines += ["", f"The pipeline's busiest IPU waits {profile.bubble:.1%} of the time."]
    if profile.unmeasured:
        lines += ["", f"* {UNBACKED}: {', '.join(profile.unmeasured)}."]
    return "\n".join(lines)
