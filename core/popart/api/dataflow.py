"""Which tensors a step returns, and for which of its batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

from popart.api.enums import AnchorReturnTypeId, ExchangeStrategy, TileSet
from popart.errors import PopartError, not_found
from popart.plan import Anchor, AnchorKind

_KINDS: dict[str, AnchorKind] = {"all": "All", "everyn": "EveryN", "final": "Final", "sum": "Sum"}


def _positive(what: str, number: object) -> int:
    if not isinstance(number, Integral) or int(number) < 1:
        raise PopartError(f"{what} must be a whole number of at least 1, got {number!r}")
    return int(number)


@dataclass(init=False)
class AnchorReturnType:
    """All, EveryN with a period, Final or Sum. The tile set and exchange strategy are hints."""

    anchor: Anchor

    def __init__(
        self,
        anchorReturnTypeString: str,
        returnPeriod: int | TileSet | None = None,
        tileSet: TileSet | ExchangeStrategy = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        kind = _KINDS.get(str(anchorReturnTypeString).lower())
        if kind is None:
            raise not_found("anchor return type", str(anchorReturnTypeString), _KINDS.values())
        # Without a period, PopART takes the two hints one place earlier.
        hints = {type(each): each for each in (exchangeStrategy, tileSet, returnPeriod)}
        self._hints = {TileSet: TileSet.Compute, **hints}
        period = None if isinstance(returnPeriod, TileSet) else returnPeriod
        if kind != "EveryN" and period is not None:
            raise PopartError(f"only EveryN takes a period, got {kind} with {period!r}")
        self.anchor = Anchor(kind, _positive("EveryN's period", period) if kind == "EveryN" else 1)

    def id(self) -> AnchorReturnTypeId:
        return AnchorReturnTypeId[self.anchor.kind]

    def rp(self) -> int:
        if self.anchor.kind != "EveryN":
            raise PopartError(f"only EveryN has a period, and this is {self.anchor.kind}")
        return self.anchor.period

    def tileSet(self) -> object:
        return self._hints[TileSet]

    def exchangeStrategy(self) -> object:
        return self._hints[ExchangeStrategy]


class DataFlow:
    """`anchorTensors` maps names to return types, or lists names that share `anchorReturnType`."""

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] | None = None,
    ) -> None:
        given = anchorTensors if anchorIds is None else anchorIds
        if not isinstance(given, Mapping):
            listed = [given] if isinstance(given, str) else given
            given = dict.fromkeys(listed, anchorReturnType or AnchorReturnType("All"))
        for name, kind in given.items():
            if not isinstance(name, str) or not isinstance(kind, AnchorReturnType):
                raise PopartError(
                    f"an anchor needs a name and an AnchorReturnType, got {name!r}: {kind!r}"
                )
        self._anchors: dict[str, AnchorReturnType] = dict(given)
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        batches = _positive("batchesPerStep", batchesPerStep)
        for name, kind in self._anchors.items():
            kind.anchor.check(name, batches)
        self._batches = batches

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, tensorId: str) -> bool:
        return tensorId in self._anchors

    def art(self, tensorId: str) -> AnchorReturnType:
        if tensorId not in self._anchors:
            raise not_found("anchor", tensorId, self._anchors)
        return self._anchors[tensorId]
