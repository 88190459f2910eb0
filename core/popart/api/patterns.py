"""Which patterns a session applies."""

from __future__ import annotations

from collections.abc import Iterable

from popart.api.enums import PatternsLevel
from popart.errors import PopartError, UnknownAttribute, not_found
from popart.registry import registry

_GRADIENTS = (
    *("Abs", "Sin", "Cos", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Reciprocal", "MulArg"),
    *("SubtractArg1", "DivArg0", "DivArg1", "PowArg0", "PowArg1", "Atan2Arg0", "Atan2Arg1"),
    *("FmodArg0", "MatMulLhs", "MatMulRhs", "ConvFlipWeights"),
)
_MANDATORY = (
    *(f"{name}GradOp" for name in _GRADIENTS),
    *("MatMulOp", "ConvDataGrad", "ConvTranspose", "CoshOp", "RandomNormalLikeOpPattern"),
    *("RandomUniformLikeOpPattern", "ZerosLikeOpPattern", "ScanToLoop", "LoopScanOut"),
    "AllReduceToIdentity",
)
_DEFAULT = (
    *("PreUniRepl", "PostNRepl", "OpToIdentity", "TransposeToIdentityOrReshapePattern"),
    *("SoftmaxGradDirect", "NlllWithSoftmaxGradDirect", "SplitOp", "SplitGradOpToConcat"),
    *("SumToAdd", "PadSum", "NegativeOneScale", "UpsampleToResize", "PackedDataBlock"),
    *("DecomposeBinaryConstScalar", "ExpandCast", "ConvFlipWeightsDoubleFlip", "InPlace"),
    *("RemoveUnnecessaryLossGradCast", "InitAccumulate", "LambSerialisedWeight"),
)
_OFF = (
    *("LSTMOp", "Slice2SliceSubsample", "SplitGather", "TiedGather", "TiedGatherAccumulate"),
    "UpdateInplacePrioritiesForIpu",
)


def _lowest_levels() -> dict[str, PatternsLevel]:
    """Each name with the level that turns it on. One that no plugin defines is a hint."""
    return {
        **dict.fromkeys(_MANDATORY, PatternsLevel.Minimal),
        **dict.fromkeys(_DEFAULT, PatternsLevel.Default),
        **dict.fromkeys(_OFF, PatternsLevel.All),
        **{
            name: PatternsLevel.Default if each.default else PatternsLevel.All
            for name, each in registry.patterns().items()
        },
    }


def pattern_name(name: str) -> str:
    """Checks a name. PopART's properties spell Softmax with a capital M."""
    known, spelt = _lowest_levels(), name.replace("SoftMax", "Softmax")
    if spelt not in known:
        raise not_found("pattern", name, known)
    return spelt


class Patterns:
    """Those of a level, or only those named. Each pattern is also an attribute to read or set."""

    _level: PatternsLevel
    _chosen: dict[str, bool]

    def __init__(
        self,
        level: PatternsLevel | Iterable[str] = PatternsLevel.Default,
        *,
        patterns: Iterable[str] | None = None,
    ) -> None:
        given = level if patterns is None else patterns
        if isinstance(given, PatternsLevel):
            self._level, self._chosen = given, {}
        elif isinstance(given, str) or not isinstance(given, Iterable):
            raise PopartError(f"Patterns needs a PatternsLevel or a list of names, got {given!r}")
        else:
            self._level = PatternsLevel.NoPatterns
            self._chosen = dict.fromkeys(map(pattern_name, given), True)

    def isPatternEnabled(self, name: str) -> bool:
        name = pattern_name(name)
        return self._chosen.get(name, _lowest_levels()[name].value <= self._level.value)

    def enablePattern(self, name: str, enable: bool) -> Patterns:
        self._chosen = self._chosen | {pattern_name(name): bool(enable)}
        return self

    def enableRuntimeAsserts(self, enable: bool) -> Patterns:
        """A hint: no pattern is mandatory here, so there is nothing to assert."""
        return self

    def selected(self) -> list[str]:
        """The installed patterns that are on."""
        return list(filter(self.isPatternEnabled, registry.patterns()))

    def __getattr__(self, name: str) -> bool:
        try:
            return self.isPatternEnabled(name)
        except PopartError as error:
            raise UnknownAttribute(*error.args) from None

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.enablePattern(name, bool(value))

    def __repr__(self) -> str:
        return f"Patterns({self.selected()})"
