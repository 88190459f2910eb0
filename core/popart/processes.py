"""The processes that train one model together."""

from __future__ import annotations

from collections.abc import Callable

from popart.tensor_type import NDArray


class Ranks:
    """A process on its own. A plugin's subclass, from `popart.ranks()`, joins several.

    Every rank has to call the same methods in the same order.
    """

    index = 0
    count = 1

    def sum(self, data: NDArray) -> NDArray:
        """The sum of every rank's float32 or float64 `data`."""
        return data

    def gather(self, data: NDArray) -> NDArray:
        """Every rank's `data`, along a new first axis."""
        return data[None]

    def broadcast(self, data: NDArray) -> NDArray:
        """The first rank's `data`."""
        return data

    def on_first(self, action: Callable[[], object]) -> None:
        """Run `action` on the first rank alone. All ranks wait for it, and fail if it does."""
        action()


ALONE = Ranks()
