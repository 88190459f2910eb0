"""The session lifecycle: one model's state on a device, and the programs compiled to use it."""

from __future__ import annotations

import copy
import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import TensorProto

from popart import feeds, names
from popart.array.random import random_state
from popart.collection import collection_paused
from popart.definitions.device import Device
from popart.definitions.device import OutOfMemoryException as OutOfMemoryException  # As upstream.
from popart.definitions.optimizer import Optimizer, Snapshot
from popart.errors import PopartError, blame, not_found, quoted
from popart.ir.graph import Graph
from popart.onnx_io.exporter import save_model
from popart.onnx_io.importer import import_model, possible_weights
from popart.onnx_io.model import ModelSource, OnnxModel
from popart.onnx_io.modes import in_inference_mode, with_separate_statistics
from popart.onnx_io.protos import element_name
from popart.passes.hyperparameters import check_replacement, runtime_values
from popart.passes.pipeline import run_passes
from popart.plan import Plan
from popart.registry import registry
from popart.saved_state import separate_state
from popart.specialisation import Specialisation
from popart.staging import Probe, check_stage, key_of, stand_in
from popart.tensor_type import NDArray, TensorType

# How many combinations of plan and input shapes stay compiled.
SPECIALISATION_LIMIT = 32


class Session:
    """Every plan that a session runs, at any input shapes, shares one copy of the weights.

    With `constant_weights` they are compiled in, and cannot be written. With `takes_weights`
    the model's initializers follow the device's weights, so that the file's take no memory.
    """

    def __init__(
        self,
        source: ModelSource,
        device: Device | str = "cpu",
        *,
        constant_weights: bool = False,
        takes_weights: bool = False,
    ) -> None:
        self.device = registry.device(device) if isinstance(device, str) else device
        model, self.saved_state = separate_state(OnnxModel.load(source))
        """Optimizer state that came in the file. It is not used unless it is written."""
        model.check()
        self.model = with_separate_statistics(model)
        self.weight_names = [] if constant_weights else possible_weights(self.model)
        self._takes_weights = takes_weights
        self._state: dict[str, TensorType] = {}
        self._optimizer: Optimizer | None = None
        self._optimizer_state: dict[str, dict[str, str]] = {}
        self._specialisations: OrderedDict[Hashable, Specialisation] = OrderedDict()
        self._latest: tuple[Plan, Specialisation] | None = None
        self._probes: WeakValueDictionary[Hashable, Probe] = WeakValueDictionary()
        self._container_inputs = model.sequence_inputs | model.optional_inputs
        self._takes_only_numbers = not self._container_inputs and not any(
            each.type.tensor_type.elem_type == TensorProto.STRING
            for each in model.proto.graph.input
        )
        self._lock = threading.RLock()
        self._create(names.RANDOM_SEED, random_state(0))
        for name in self.weight_names:
            self._create(name, self.model.initializers[name])
            self._follow_device(name)

    def _follow_device(self, name: str, graph: Graph | None = None) -> None:
        if self._takes_weights and (view := self.device.view(name)) is not None:
            self.model.initializers[name] = view
            if graph and name in graph.variables:
                graph.variables[name].initial = view

    def _create(self, name: str, data: NDArray) -> None:
        self.device.write(name, data)
        self._state[name] = TensorType.of(data)

    @cached_property
    def _inference_model(self) -> OnnxModel:
        return in_inference_mode(self.model)

    @property
    def state_types(self) -> Mapping[str, TensorType]:
        """The weights, and all other state that the plans used so far have made."""
        return self._state

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer in force. An update replaces it, and never edits it."""
        return self._optimizer

    def import_graph(
        self,
        input_types: Mapping[str, TensorType],
        inference_mode: bool = False,
        inputs: Mapping[str, NDArray] | None = None,
    ) -> Graph:
        """The model's graph, before any pass. If data decides its shapes: `inputs`, or ones."""
        with self._lock:
            # The loss is never looked up. It says that gradients may be taken.
            plan = Plan({}, loss="", inference_mode=inference_mode)
            return self._import_whole(plan, input_types, inputs)

    def _import(
        self, plan: Plan, input_types: Mapping[str, TensorType], answers: Mapping[str, NDArray]
    ) -> tuple[Graph, Collection[str]]:
        model = self._inference_model if plan.inference_mode else self.model
        weights, differentiated = set(self.weight_names), plan.loss is not None
        graph, questions = import_model(
            model, input_types, weights, answers, differentiated=differentiated
        )
        graph.answers = dict(answers)
        return graph, questions

    def _import_whole(
        self,
        plan: Plan,
        types: Mapping[str, TensorType],
        arrays: Mapping[str, NDArray] | None,
        known: Mapping[str, NDArray] | None = None,
    ) -> Graph:
        answers = dict(known or {})
        graph, questions = self._import(plan, types, answers)
        for stage in count():
            if not questions:
                break
            check_stage(stage)
            culprit = f"the values of {quoted(questions)} decide shapes, and no data is given"
            with blame(culprit) if arrays is None else nullcontext():
                data = arrays or {name: stand_in(each) for name, each in types.items()}
                answers |= Probe(graph, questions, plan, self.device).run(data)
                graph, questions = self._import(plan, types, answers)
        return graph

    def specialise(
        self,
        plan: Plan,
        input_types: Mapping[str, TensorType],
        answers: Mapping[str, NDArray] | None = None,
    ) -> Specialisation:
        """Build the program for inputs of these types, which are those of one batch.

        If the data decides its shapes, the result serves to look at and to create state, but
        refuses to run: only `run` has the data. An earlier graph's `answers` stand in for it.
        The session adopts the optimizer of the first plan that has one; see `update_optimizer`.
        """
        with self._lock, collection_paused():
            graph = self._import_whole(plan, input_types, None, answers)
            specialisation = self._finish(graph, plan)
            if containers := sorted({*self._container_inputs, *specialisation.containers}):
                specialisation.refusal = f"{quoted(containers)} are sequences or optionals"
            elif graph.answers:
                specialisation.refusal = (
                    f"the run-time values of {quoted(graph.answers)} decide shapes"
                )
            if specialisation.refusal:
                specialisation.refusal += (
                    ", but this session needs tensors of fixed shapes; "
                    "use popart.Model, or popart.Trainer with one micro-batch"
                )
            return specialisation

    def _finish(self, graph: Graph, plan: Plan) -> Specialisation:
        if plan.optimizer:
            if self._optimizer:
                check_replacement(self._optimizer, plan.optimizer)
            plan = replace(plan, optimizer=self._optimizer or _detached(plan.optimizer))
        plan, containers = _anchor_elements(graph, plan)
        run_passes(graph, plan)
        specialisation = Specialisation(graph, plan, self.device, self._lock)
        specialisation.containers = containers
        self._optimizer = plan.optimizer or self._optimizer
        self._adopt_variables(graph)
        return specialisation

    def _adopt_variables(self, graph: Graph) -> None:
        fresh = {name: each for name, each in graph.variables.items() if name not in self._state}
        for name, variable in fresh.items():
            self._create(name, variable.initial)
            if variable.owner:
                prefix = name.removesuffix(variable.owner)
                self._optimizer_state.setdefault(variable.owner, {})[prefix] = name
        if self._optimizer and self._optimizer.rule.restate_function:
            # New state was derived from the file's weights, which may have changed since.
            for weight in {variable.owner for variable in fresh.values() if variable.owner}:
                self._restate(weight, self.model.initializers[weight], self._optimizer)

    def run(
        self, plan: Plan, inputs: Mapping[str, Any], extra: Collection[str] = ()
    ) -> dict[str, Any]:
        """Run one batch, compiling if its shapes are new. `extra` are inputs for `plan.extend`.

        A sequence is a list, an empty optional is None, and strings are in arrays of objects.
        """
        latest = self._latest
        if latest and latest[0] is plan and (results := latest[1].run_exact(inputs)) is not None:
            return results
        if self._takes_only_numbers:
            arrays = {
                name: x if type(x) is np.ndarray else feeds.as_array(name, x)
                for name, x in inputs.items()
            }
        else:
            arrays = feeds.as_tensors(self.model, inputs)
        key: Hashable = plan, *[(name, x.shape, x.dtype) for name, x in arrays.items()]
        with self._lock:
            compiled = self._specialisations.get(key)
            if compiled is None:
                with collection_paused():
                    key, compiled = self._find(key, plan, arrays, extra)
            self._specialisations.move_to_end(key)
            is_plain = not (compiled.probes or compiled.containers) and self._takes_only_numbers
            self._latest = (
                (plan, compiled)
                if is_plain and arrays.keys() == compiled.input_types.keys()
                else None
            )
            ready = [feeds.convert(x, arrays[x], t.dtype) for x, t in compiled.input_types.items()]
            with blame("the outputs do not fit in memory"):
                results = {name: np.empty(*each) for name, each in compiled.anchor_types.items()}
            compiled.run(ready, list(results.values()))
        if not compiled.containers:
            return results
        packed = {
            name: None if elements is None else [results[each] for each in elements]
            for name, elements in compiled.containers.items()
        }
        return {name: packed[name] if name in packed else results[name] for name in plan.anchors}

    def _find(
        self, key: Hashable, plan: Plan, arrays: Mapping[str, NDArray], extra: Collection[str]
    ) -> tuple[Hashable, Specialisation]:
        """Follow the probes to the program for this data, making whatever is missing."""
        if plan.batches_per_step * plan.micro_batches * plan.replicas > 1:
            raise PopartError("run takes one batch; for a plan with several, use specialise")
        answers: dict[str, NDArray] = {}
        probes: list[Probe] = []
        while key not in self._specialisations:
            probe = self._probes.get(key)
            if probe is None:
                if self._takes_only_numbers:
                    arrays = {name: feeds.as_array(name, x) for name, x in arrays.items()}
                types = feeds.input_types(feeds.declared_for(self.model, arrays), arrays, extra)
                graph, questions = self._import(plan, types, answers)
                if not questions:
                    compiled = self._finish(graph, plan)
                    compiled.prepare()
                    for name in self.weight_names:
                        self._follow_device(name, graph)
                    self._specialisations[key] = compiled
                    compiled.probes = probes
                    if len(self._specialisations) > SPECIALISATION_LIMIT:
                        self._specialisations.popitem(last=False)
                    break
                check_stage(len(probes))
                self._probes[key] = probe = Probe(graph, questions, plan, self.device)
            probes.append(probe)
            found = probe.run(arrays)
            answers |= found
            key = probe, key_of(found)
        return key, self._specialisations[key]

    def read(self, name: str) -> NDArray:
        """The present value of an initializer or of any other state."""
        with self._lock:
            if name in self._state:
                return self.device.read(name)
        if name in self.model.initializers:
            return self.model.initializers[name].copy()
        raise not_found("weight", name, {*self._state, *self.model.initializers})

    def check_state(self, name: str, data: Any) -> NDArray:
        """`data` in the type of the state that it is meant for."""
        if name not in self._state:
            if name in self.model.initializers:
                raise PopartError(f"{name!r} is compiled in as a constant, and cannot be written")
            raise not_found("weight", name, self._state)
        array = feeds.convert(name, data, self._state[name].dtype)
        if array.shape != self._state[name].shape:
            raise PopartError(f"{name!r} needs {self._state[name]}, got shape {list(array.shape)}")
        return array

    def write(self, values: Mapping[str, Any]) -> None:
        """Overwrite weights or other state: all of `values`, or none if one does not fit."""
        with self._lock:
            arrays = {name: self.check_state(name, data) for name, data in values.items()}
            for name, array in arrays.items():
                # State that comes along with its weight already agrees with it.
                dependent = self._optimizer_state.get(name, {}).values()
                restates = self._optimizer and self._optimizer.rule.restate_function
                stale = restates and dependent and arrays.keys().isdisjoint(dependent)
                before = self.device.read(name) if stale else None
                self.device.write(name, array)
                if before is not None and self._optimizer:
                    self._restate(name, before, self._optimizer)

    def set_random_seed(self, seed: int) -> None:
        self.write({names.RANDOM_SEED: random_state(seed)})

    def update_optimizer(self, optimizer: Optimizer) -> None:
        """Change the hyperparameters that are not constant. Nothing is recompiled."""
        with self._lock:
            before = self._optimizer
            if before is not None:
                check_replacement(before, optimizer)
            self._optimizer = _detached(optimizer)
            for name, data in runtime_values(optimizer, self._state).items():
                self.device.write(name, data)
            if before is not None and before.rule.restate_function:
                for weight in self._optimizer_state:
                    # A learning-rate schedule must not cost a round trip of every weight.
                    old, new = before.numbers_for(weight), optimizer.numbers_for(weight)
                    folds = old if before.rule.folds is None else before.rule.folds
                    if any(old.get(key) != new.get(key) for key in folds):
                        self._restate(weight, self.device.read(weight), before)

    def _restate(self, weight: str, old_weight: NDArray, old_optimizer: Optimizer) -> None:
        assert self._optimizer is not None
        assert self._optimizer.rule.restate_function is not None

        def snapshot(data: NDArray, optimizer: Optimizer) -> Snapshot:
            return Snapshot(data, optimizer.numbers_for(weight), optimizer.settings)

        variables = self._optimizer_state[weight]
        changed = self._optimizer.rule.restate_function(
            {prefix: self.device.read(name) for prefix, name in variables.items()},
            snapshot(old_weight, old_optimizer),
            snapshot(self.device.read(weight), self._optimizer),
        )
        for prefix, data in changed.items():
            self.device.write(variables[prefix], self.check_state(variables[prefix], data))

    def weights(self) -> dict[str, NDArray]:
        with self._lock:
            return {name: self.device.read(name) for name in self.weight_names}

    def save(self, path: str | os.PathLike[str], *, inference_mode: bool = True) -> None:
        """Write the model with its present weights, atomically."""
        save_model(self._inference_model if inference_mode else self.model, self.weights(), path)


def _anchor_elements(graph: Graph, plan: Plan) -> tuple[Plan, dict[str, list[str] | None]]:
    """Anchor each sequence's elements in its place."""
    anchors, containers = dict(plan.anchors), dict[str, list[str] | None]()
    for name in [name for name in anchors if name in graph.containers]:
        anchor, values = anchors.pop(name), graph.containers[name]
        elements = {element_name(name, index): x for index, x in enumerate(values or ())}
        for element, value in elements.items():
            graph.anchor(element, value)
        anchors |= dict.fromkeys(elements, anchor)
        containers[name] = None if values is None else list(elements)
    return replace(plan, anchors=anchors) if containers else plan, containers


def _detached(optimizer: Optimizer) -> Optimizer:
    """A copy that later edits by the user cannot reach."""
    optimizer.check()
    values = copy.deepcopy((optimizer.hyperparameters, optimizer.settings, optimizer.specific))
    return Optimizer(optimizer.rule, *values, optimizer.loss_scaling)
