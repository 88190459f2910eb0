"""Decides which of a model's initializers train."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from popart.plugin import (
    Graph,
    OnnxModel,
    PopartError,
    Value,
    is_float,
    is_setting,
    not_found,
    trace_flow,
)
from popart_tools.tables import table_kind


@dataclass(frozen=True)
class Selection:
    """Every floating-point initializer is in one of the two groups, with the reason."""

    trained: dict[str, str]
    frozen: dict[str, str]

    def __str__(self) -> str:
        groups = {"trained": self.trained, "frozen": self.frozen}
        return "\n".join(
            f"{title:8}{name!r}: {reason}"
            for title, group in groups.items()
            for name, reason in group.items()
        )


class Selector:
    """Holds `train=` and `freeze=`, and applies them and the default rule to a graph."""

    def __init__(
        self,
        model: OnnxModel,
        train: str | Iterable[str] | None,
        freeze: str | Iterable[str],
        adapters: Collection[str] = (),
    ) -> None:
        """With `adapters`, only they and the matches of `train` are trained."""
        self._model, self._adapters = model, adapters
        train = train or () if adapters else train
        self._names = [name for name, data in model.initializers.items() if is_float(data.dtype)]
        self._train = None if train is None else matches("train", train, self._names)
        self._freeze = matches("freeze", freeze or (), self._names)

    def select(self, graph: Graph, loss: Value) -> tuple[Selection, list[str]]:
        """Also returns the weights that would train, but for an op that has no gradient."""
        frozen = {
            name: f"matches freeze={pattern!r}"
            for pattern, names in self._freeze.items()
            for name in names
        }
        frozen |= {name: why for name in self._names if (why := _never_trains(graph, name))}
        by_default = {x: _left_out(graph, x) for x in self._names if x not in frozen}
        if self._train is None:
            trained = {x: "reaches the loss" for x, why in by_default.items() if not why}
        else:
            trained = {x: "a low-rank adapter" for x in self._adapters if x in by_default}
            for pattern, names in self._train.items():
                # "encoder.*" means the encoder's weights, and not its masks and statistics too.
                allowed = [name for name in names if name in by_default]
                chosen = [name for name in allowed if not by_default[name]] or allowed
                trained |= dict.fromkeys(chosen, f"matches train={pattern!r}")
        unasked = "left as it is by LoRA" if self._adapters else "not in train="
        frozen |= {x: why or unasked for x, why in by_default.items() if x not in trained}

        values = {name: graph.variables[name].value for name in trained}
        flow = trace_flow(graph, loss, set(values.values()))
        blocked = [name for name, value in values.items() if value in flow.blocked]
        # The choice holds for every batch, and another one may take another branch.
        unread = {name for name, value in graph.tensors.items() if value not in flow.reaching}
        elsewhere = self._model.behind_subgraphs(unread)
        for name, value in values.items():
            if value in flow.blocked:
                frozen[name] = f"{flow.blocked[value]} has no gradient"
            elif value not in flow.reaching and name in elsewhere:
                trained[name] = "reaches the loss through a subgraph that this batch does not enter"
            elif value not in flow.reaching:
                frozen[name] = "does not reach the loss"
            elif not flow.differentiable(value):
                frozen[name] = "reaches the loss only through inputs that have no derivative"
        trained = {name: why for name, why in trained.items() if name not in frozen}
        self._check(trained, frozen, blocked)
        return Selection(trained, frozen), blocked

    def _check(self, trained: Collection[str], frozen: dict[str, str], blocked: list[str]) -> None:
        for pattern, names in (self._train or {}).items():
            refused = [x for x in names if x in blocked]
            if refused or not any(name in trained for name in names):
                name = (refused or names)[0]
                raise PopartError(f"train={pattern!r} cannot train {name!r}: {frozen[name]}")
        if not trained:
            listed = "; ".join(f"{name!r}: {why}" for name, why in list(frozen.items())[:8])
            raise PopartError(f"nothing to train: {listed or 'the model has no float initializer'}")


def as_patterns(given: str | Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def matches(
    keyword: str, patterns: str | Iterable[str], names: Collection[str]
) -> dict[str, list[str]]:
    found = {}
    for pattern in as_patterns(patterns):
        if not isinstance(pattern, str):
            raise PopartError(f"{keyword}= needs names or patterns, got {pattern!r}")
        # A name may itself hold brackets or stars.
        matching = [pattern] if pattern in names else [x for x in names if fnmatchcase(x, pattern)]
        if not matching:
            raise PopartError(f"{keyword}=: {not_found('weight', pattern, names)}")
        found[pattern] = matching
    return found


def _never_trains(graph: Graph, name: str) -> str | None:
    if name not in graph.variables:
        return "a setting that is compiled in"
    return "a running statistic" if graph.variables[name].updated else None


def _left_out(graph: Graph, name: str) -> str | None:
    """Why an initializer trains only if the user asks for it."""
    variable = graph.variables[name]
    if is_setting(variable.value):
        return "a statistic or a setting of its op"
    if not variable.value.shape:
        return "a scalar"
    return table_kind(variable.value, variable.initial)
