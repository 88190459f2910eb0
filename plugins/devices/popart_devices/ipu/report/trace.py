"""The Trace Event Format: a process for each IPU, with its steps, its stages and its memory."""

from __future__ import annotations

from typing import Any

from popart_devices.ipu.prediction import FORMAT_VERSION, Prediction

_STEPS, _STAGES = 1, 2


def trace(profile: Prediction) -> dict[str, Any]:
    """What repeats is shown once, where it first runs."""
    events: list[dict[str, Any]] = []

    def microseconds(cycles: float) -> float:
        # Whole nanoseconds, so that a reader's rounding cannot make neighbours overlap.
        return round(float(cycles) * 1e9 / profile.chip.hertz) / 1e3

    def span(name: str, ipu: int, track: int, record: Any, **details: Any) -> None:
        start, end = microseconds(record["start"]), microseconds(record["end"])
        place = {"pid": ipu + 1, "tid": track, "ts": start, "dur": round(end - start, 3)}
        events.append({"ph": "X", "name": name, **place, "args": details})

    for ipu in range(profile.mapped.ipus):
        names = [("process", 0, f"IPU {ipu}"), ("thread", _STEPS, "steps")]
        for kind, track, name in (*names, ("thread", _STAGES, "pipeline")):
            place = {"pid": ipu + 1, "tid": track}
            events.append({"ph": "M", "name": f"{kind}_name", **place, "args": {"name": name}})
    for step, record in profile.steps():
        name = f"{step.node.op_type}: {step.label}" if step.node else step.label
        cycles = {f"{x} cycles in all": float(record[x]) for x in ("compute", "exchange", "sync")}
        span(name, step.instruction.ipu, _STEPS, record, node=repr(step.node), **cycles)
    for each in profile.outcome.events:
        details = {key: int(each[key]) for key in ("turn", "repeats")}
        span(f"stage {each['stage']}", int(each["ipu"]), _STAGES, each, **details)
    for instruction, record in zip(
        profile.mapped.instructions, profile.outcome.records, strict=True
    ):
        if record["total_bytes"]:
            place = {"pid": instruction.ipu + 1, "ts": microseconds(record["start"])}  # type: ignore[dict-item]
            size = {"bytes": int(record["total_bytes"])}
            events.append({"ph": "C", "name": "temporaries", **place, "args": size})
    return {"traceEvents": events, "otherData": {"format_version": FORMAT_VERSION}}
