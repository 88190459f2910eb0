"""Finds plugins through entry points, loads them on demand, and indexes what they define."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

import importlib_metadata
import pluggy

from popart import hooks
from popart.definitions.device import Device
from popart.definitions.op import AnyOp, Op
from popart.definitions.optimizer import UpdateRule
from popart.definitions.passes import Pattern, Transform
from popart.errors import PopartError, blame, not_found

T = TypeVar("T")

_KINDS = {Op: "ops", Pattern: "patterns", Transform: "transforms", UpdateRule: "optimizers"}


def defined_in(kind: type[T], *modules: ModuleType) -> list[T]:
    """Every definition of one kind in some modules: what a hook usually returns."""
    found = (each for module in modules for each in vars(module).values())
    return list(dict.fromkeys(each for each in found if isinstance(each, kind)))


def _served(entry: importlib_metadata.EntryPoint) -> str:
    """An entry point's name without the suffix that lets a package use that name twice."""
    return entry.name.partition(":")[0]


class Registry:
    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("popart")
        self._manager.add_hookspecs(hooks)
        self._lock = threading.RLock()
        self._loaded: set[tuple[str, str | None]] = set()
        self._indexes: dict[Hashable, dict[Any, Any]] = {}

    @cached_property
    def _entry_points(self) -> importlib_metadata.EntryPoints:
        return importlib_metadata.entry_points()

    def advertised(self, kind: str) -> list[str]:
        """What the entry points of a group serve. Nothing is imported."""
        return sorted(set(map(_served, self._entry_points.select(group=f"popart.{kind}"))))

    def _load(self, kind: str, name: str | None = None) -> None:
        if (kind, name) in self._loaded:
            return
        for entry in self._entry_points.select(group=f"popart.{kind}"):
            wanted = name in (None, _served(entry))
            if wanted and not self._manager.has_plugin(entry.value):
                with blame(f"plugin {entry.value!r} failed to load"):
                    self._add(entry.load(), entry.value)
        self._loaded.add((kind, name))

    def _add(self, plugin: object, name: str | None = None) -> None:
        self._manager.register(plugin, name)
        try:
            self._manager.check_pending()
        except pluggy.PluginValidationError:
            self._manager.unregister(plugin)
            raise
        self._indexes.clear()

    def _index(self, kind: str, name: str | None, key: Callable[[Any], Any]) -> dict[Any, Any]:
        """The definitions of a kind by `key`, which is None for those to leave out."""
        with self._lock:
            self._load(kind, name)
            if (kind, name) not in self._indexes:
                index: dict[Any, Any] = {}
                for definitions in getattr(self._manager.hook, f"popart_{kind}")():
                    for each in definitions:
                        label = key(each)
                        if label is not None and index.setdefault(label, each) is not each:
                            raise PopartError(f"two plugins define {label!r} among the {kind}")
                # Sorted, so that nothing depends on the order in which plugins were loaded.
                self._indexes[kind, name] = dict(sorted(index.items()))
            return self._indexes[kind, name]

    def register(self, *definitions: Any) -> object:
        """Add definitions that no installed package brings. Returns a handle for `unregister`."""
        by_kind: dict[str, list[Any]] = {}
        for each in definitions:
            is_device = isinstance(each, type) and issubclass(each, Device)
            if not is_device and type(each) not in _KINDS:
                raise PopartError(f"can register only what a plugin decorator made, got {each!r}")
            by_kind.setdefault("devices" if is_device else _KINDS[type(each)], []).append(each)

        def hook(items: list[Any]) -> Callable[[], list[Any]]:
            return hooks.hookimpl(lambda: items)

        plugin = SimpleNamespace(**{f"popart_{k}": hook(items) for k, items in by_kind.items()})
        with self._lock:
            self._add(plugin)
        return plugin

    def unregister(self, handle: object) -> None:
        with self._lock:
            self._manager.unregister(handle)
            self._indexes.clear()

    @contextmanager
    def registered(self, *definitions: Any) -> Iterator[None]:
        handle = self.register(*definitions)
        try:
            yield
        finally:
            self.unregister(handle)

    def ops(self, domain: str) -> dict[tuple[str, int], AnyOp]:
        """A domain's ops, by type and first opset."""
        return self._index(
            "ops", domain, lambda op: (op.op_type, op.since) if op.domain == domain else None
        )

    def find_op(self, domain: str, op_type: str, opset: int) -> AnyOp | None:
        ops = self.ops(domain)
        versions = (ops.get((op_type, since)) for since in range(min(opset, _LAST_OPSET), 0, -1))
        return next(filter(None, versions), None)

    def op(self, domain: str, op_type: str, opset: int) -> AnyOp:
        if found := self.find_op(domain, op_type, opset):
            return found
        known = {name for name, since in self.ops(domain) if since <= opset}
        raise not_found(f"op in {domain} (opset {opset})", op_type, known)

    def patterns(self) -> dict[str, Pattern]:
        return self._index("patterns", None, lambda pattern: pattern.name)

    def transforms(self) -> dict[str, Transform]:
        return self._index("transforms", None, lambda transform: transform.name)

    def _by_name(self, kind: str, name: str) -> dict[str, Any]:
        return self._index(kind, name.lower(), lambda each: each.name.lower())

    def has_device(self, name: str) -> bool:
        return name.lower() in self._by_name("devices", name)

    def _named(self, kind: str, name: str) -> Any:
        index = self._by_name(kind, name)
        if name.lower() not in index:
            raise not_found(f"{kind[:-1]} plugin", name, {*index, *self.advertised(kind)})
        return index[name.lower()]

    def optimizer(self, name: str) -> UpdateRule:
        rule: UpdateRule = self._named("optimizers", name)
        return rule

    def device(self, name: str, **options: Any) -> Device:
        """A new instance of a device."""
        kind: Callable[..., Device] = self._named("devices", name)
        with blame(f"device {name!r}"):
            return kind(**options)

    def export(self, name: str) -> Any:
        """The object that a plugin offers as `popart.<name>`, or None."""
        for entry in self._entry_points.select(group="popart.exports", name=name):
            with blame(f"plugin {entry.value!r} failed to load"):
                return entry.load()
        return None


# Bounds the search for an op's version, whatever opset a file claims.
_LAST_OPSET = 100

registry = Registry()
