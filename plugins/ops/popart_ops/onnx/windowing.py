"""The attributes that place a sliding window, which convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from popart.plugin import PopartError, Shape
from popart.primitives import window_spans
from popart_ops.common import one_of

Pads = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    sizes: Shape
    strides: Shape
    dilations: Shape
    pads: Pads
    auto_pad: str

    @property
    def spans(self) -> Shape:
        return window_spans(self.sizes, self.dilations)

    @property
    def keeps_size(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def shared_out(self, total: int) -> tuple[int, int]:
        """The two pads of an axis that needs `total`."""
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return before, total - before

    def pads_for(self, extents: Shape) -> Pads:
        if not self.keeps_size:
            return self.pads
        return tuple(
            self.shared_out(max((extent - 1) // stride * stride + span - extent, 0))
            for extent, stride, span in zip(extents, self.strides, self.spans, strict=True)
        )


def per_axis(name: str, values: Sequence[int], count: int, least: int) -> Shape:
    """An attribute of `count` numbers that are at least `least`, which is also their default."""
    if values and (len(values) != count or min(values) < least):
        raise PopartError(f"needs {name} of {count} numbers from {least} up, got {list(values)}")
    return tuple(values) or (least,) * count


def read_window(
    shape: Shape,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    rank = len(kernel)
    if not rank or len(shape) != rank + 2:
        raise PopartError(
            f"needs an input of [batch, channels] and an axis for each of the kernel's, "
            f"got {list(shape)} and a kernel of {list(kernel)}"
        )
    one_of("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if any(pads) and auto_pad not in ("", "NOTSET"):
        raise PopartError(f"needs either pads or auto_pad, got {list(pads)} and {auto_pad!r}")
    widths = per_axis("pads", pads, 2 * rank, 0)
    return Window(
        per_axis("a kernel", kernel, rank, 1),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
        tuple(zip(widths[:rank], widths[rank:], strict=True)),
        auto_pad,
    )
