"""Finds plugins through entry points, loads them on demand, and indexes what they define.

A plugin that is broken, or that clashes with another, stops only the work that needs it.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import importlib_metadata
import pluggy
from importlib_metadata import EntryPoint

from popart import hooks
from popart.definitions.device import Device
from popart.definitions.op import AnyOp, Op
from popart.definitions.optimizer import UpdateRule
from popart.definitions.passes import Pattern, Transform
from popart.errors import PopartError, PopartWarning, blame, not_found

T = TypeVar("T")
# A definition, and the entry point that brought it unless a script did.
Claim: TypeAlias = "tuple[Any, EntryPoint | None]"

API_VERSION = 1
"""Rises when a change would break plugins. A plugin names its own in `POPART_API_VERSION`."""

_KINDS = {Op: "ops", Pattern: "patterns", Transform: "transforms", UpdateRule: "optimizers"}
KINDS = (*_KINDS.values(), "devices")
_OWN_PACKAGE = "open-popart"
# Bounds the search for an op's version, whatever opset a file claims.
_LAST_OPSET = 100


def defined_in(kind: type[T], *modules: ModuleType) -> list[T]:
    """Every definition of one kind in some modules: what a hook usually returns."""
    found = (each for module in modules for each in vars(module).values())
    return list(dict.fromkeys(each for each in found if isinstance(each, kind)))


def _served(entry: EntryPoint) -> str:
    """An entry point's name without the suffix that lets a package use that name twice."""
    return entry.name.partition(":")[0]


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else ""


def _describe(entry: EntryPoint | None) -> str:
    return f"plugin {entry.value!r} (package {_package(entry)!r})" if entry else "this script"


def _kind_of(definition: object) -> str | None:
    is_device = isinstance(definition, type) and issubclass(definition, Device)
    return "devices" if is_device else _KINDS.get(type(definition))


def _label(kind: str, name: str | None, definition: Any) -> Any:
    """What a definition is looked up by, or None if it is not of that kind and name."""
    if _kind_of(definition) != kind:
        return None
    if kind == "ops":
        return (definition.op_type, definition.since) if definition.domain == name else None
    if name is None:
        return definition.name
    return name if definition.name.lower() == name else None


def _call_hooks(plugin: object) -> list[Any]:
    if (needed := getattr(plugin, "POPART_API_VERSION", API_VERSION)) != API_VERSION:
        raise PopartError(f"it needs version {needed!r} of the plugin API, not {API_VERSION}")
    manager = pluggy.PluginManager("popart")
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise PopartError("it has no hook: a function such as popart_ops, under @hookimpl")
    definitions = []
    for kind in KINDS:
        for each in chain.from_iterable(getattr(manager.hook, f"popart_{kind}")()):
            if _kind_of(each) != kind:
                raise PopartError(f"its hook popart_{kind} must return {kind}, got {each!r}")
            definitions.append(each)
    return definitions


@dataclass
class _Index:
    found: dict[Any, Any] = field(default_factory=dict)
    clashes: dict[Any, str] = field(default_factory=dict)
    """The labels that are refused, and why."""
    problems: dict[str, list[EntryPoint]] = field(default_factory=dict)
    """What went wrong with installed plugins, and which ones are at fault."""

    def get(self, label: Any) -> Any:
        if label in self.clashes:
            raise PopartError(self.clashes[label])
        return self.found.get(label)

    def settle(self, kind: str, label: Any, claims: list[Claim]) -> None:
        if len(claims) == 1:
            self.found[label] = claims[0][0]
            return
        named = f"{label[0]!r} (since opset {label[1]})" if kind == "ops" else repr(label)
        owners = " and ".join(sorted(_describe(entry) for _, entry in claims))
        message = f"two plugins define {named} among the {kind}: {owners}"
        strangers = [entry for _, entry in claims if entry and _package(entry) != _OWN_PACKAGE]
        own = [each for each, entry in claims if entry and entry not in strangers]
        if not all(entry for _, entry in claims):
            self.clashes[label] = message
        elif len(own) == 1:
            # Installing a package must not change, or stop, work that never asked for it.
            self.found[label] = own[0]
            self.problems[f"{message}; the built-in one is used"] = strangers
        else:
            self.problems[f"{message}; neither is used"] = strangers
            if kind not in ("patterns", "transforms"):  # Those take part in every compilation.
                self.clashes[label] = message


@dataclass(frozen=True)
class PluginStatus:
    """What came of loading one entry point."""

    kind: str
    name: str
    module: str
    package: str
    version: str
    defines: list[str]
    problems: list[str]


class Registry:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._installed: dict[str, list[Claim]] = {}
        self._failures: dict[str, str] = {}
        self._registered: dict[object, tuple[Any, ...]] = {}
        self._indexes: dict[Hashable, _Index] = {}
        self._reported: set[str] = set()

    @cached_property
    def _entry_points(self) -> importlib_metadata.EntryPoints:
        return importlib_metadata.entry_points()

    def _entries(self, kind: str, name: str | None = None) -> list[EntryPoint]:
        group = self._entry_points.select(group=f"popart.{kind}")
        return [entry for entry in group if name in (None, _served(entry))]

    def advertised(self, kind: str) -> list[str]:
        """What the entry points of a group serve. Nothing is imported."""
        return sorted(set(map(_served, self._entries(kind))))

    def _load(self, entry: EntryPoint) -> None:
        if entry.value in self._installed:
            return
        claims = self._installed[entry.value] = []
        try:
            with blame(f"{_describe(entry)} failed to load"):
                claims += [(each, entry) for each in _call_hooks(entry.load())]
        except PopartError as error:
            self._failures[entry.value] = str(error)
        except BaseException:  # After an interrupt, the next use tries again.
            del self._installed[entry.value]
            raise
        finally:
            self._indexes.clear()

    def _index(self, kind: str, name: str | None) -> _Index:
        with self._lock:
            if (kind, name) not in self._indexes:
                self._indexes[kind, name] = self._build(kind, name)
            return self._indexes[kind, name]

    def _build(self, kind: str, name: str | None) -> _Index:
        index = _Index()
        for entry in self._entries(kind, name):
            self._load(entry)
            if entry.value in self._failures:
                index.problems[self._failures[entry.value]] = [entry]
        # A notebook's cell may be run again, so a script's last definition replaces its others.
        latest = {_label(kind, name, x): (x, None) for x in chain(*self._registered.values())}
        claims: defaultdict[Any, dict[int, Claim]] = defaultdict(dict)
        for each, owner in chain(*self._installed.values(), latest.values()):
            if (label := _label(kind, name, each)) is not None:
                claims[label].setdefault(id(each), (each, owner))
        # Sorted, so that nothing depends on the order in which plugins were loaded.
        for label in sorted(claims):
            index.settle(kind, label, list(claims[label].values()))
        return index

    def _warned(self, index: _Index) -> _Index:
        for problem in index.problems:
            if problem not in self._reported:
                self._reported.add(problem)
                warnings.warn(problem, PopartWarning, stacklevel=3)
        return index

    def survey(self) -> list[PluginStatus]:
        """Load every installed plugin, and say what it defines and what is wrong with it."""
        statuses = []
        for kind, entry in [(x, each) for x in KINDS for each in self._entries(x)]:
            name = None if kind in ("patterns", "transforms") else _served(entry)
            problems = [
                text for text, at in self._index(kind, name).problems.items() if entry in at
            ]
            own = (x for x, _ in self._installed[entry.value] if _label(kind, name, x))
            defines = sorted({x.op_type if kind == "ops" else x.name for x in own})
            if not defines and not problems:
                problems = [f"{_describe(entry)} defines no {kind} for {entry.name!r}"]
            origin = entry.value, _package(entry), entry.dist.version if entry.dist else ""
            statuses.append(PluginStatus(kind, entry.name, *origin, defines, problems))
        return statuses

    def register(self, *definitions: Any) -> object:
        """Add definitions that no installed package brings. Returns a handle for `unregister`."""
        for each in definitions:
            if _kind_of(each) is None:
                raise PopartError(f"can register only what a plugin decorator made, got {each!r}")
        with self._lock:
            self._registered[handle := object()] = definitions
            self._indexes.clear()
        return handle

    def unregister(self, handle: object) -> None:
        with self._lock:
            self._registered.pop(handle, None)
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
        return self._warned(self._index("ops", domain)).found

    def find_op(self, domain: str, op_type: str, opset: int) -> AnyOp | None:
        ops = self._warned(self._index("ops", domain))
        versions = (ops.get((op_type, since)) for since in range(min(opset, _LAST_OPSET), 0, -1))
        return next(filter(None, versions), None)

    def op(self, domain: str, op_type: str, opset: int) -> AnyOp:
        if found := self.find_op(domain, op_type, opset):
            return found
        known = {name for name, since in self.ops(domain) if since <= opset}
        raise not_found(f"op in {domain} (opset {opset})", op_type, known)

    def _every(self, kind: str) -> dict[str, Any]:
        index = self._warned(self._index(kind, None))
        for clash in index.clashes.values():
            raise PopartError(clash)
        return index.found

    def patterns(self) -> dict[str, Pattern]:
        return self._every("patterns")

    def transforms(self) -> dict[str, Transform]:
        return self._every("transforms")

    def _find(self, kind: str, name: str) -> Any:
        index = self._index(kind, name.lower())
        found = index.get(name.lower())
        if found is None and index.problems:
            raise PopartError("; ".join(index.problems))
        self._warned(index)
        return found

    def has_device(self, name: str) -> bool:
        return self._find("devices", name) is not None

    def _named(self, kind: str, name: str) -> Any:
        if found := self._find(kind, name):
            return found
        scripted = (
            x.name.lower() for x in chain(*self._registered.values()) if _kind_of(x) == kind
        )
        raise not_found(f"{kind[:-1]} plugin", name, {*scripted, *self.advertised(kind)} - {name})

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
        index, offers = _Index(), [(entry, entry) for entry in self._entries("exports", name)]
        if not offers:
            return None
        index.settle("exports", name, list(offers))
        entry = self._warned(index).get(name)
        with blame(f"{_describe(entry)} failed to load"):
            return entry.load()

    def forward(self, module: str) -> None:
        """Make the module `popart.<name>`, which is being imported, the export of that name."""
        if (exported := self.export(module.removeprefix("popart."))) is None:
            raise ImportError(f"no installed plugin exports {module}", name=module)
        sys.modules[module] = exported


registry = Registry()
