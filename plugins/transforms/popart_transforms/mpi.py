"""Ranks on MPI, through mpi4py."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from popart.plugin import ALONE, NDArray, PopartError, Ranks, registry

_LEAVING, _SUM, _GATHER, _BROADCAST, _ACTION = range(5)


def _launched() -> int:
    """How many ranks the launcher of MPICH, Intel MPI, Open MPI or Slurm says that there are."""
    variables = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]
    variables += ["SLURM_STEP_NUM_TASKS"] if "PMIX_RANK" in os.environ else []
    return max(int(os.environ.get(name, 1)) for name in variables)


@cache
def ranks() -> Ranks:
    """The processes that `mpiexec` started along with this one, or else this one alone."""
    if (count := _launched()) == 1:
        return ALONE
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise PopartError(f"{count} ranks need the extra 'open-popart[mpi]': {error}") from None
    if (joined := MPI.COMM_WORLD.size) != count:
        # Each would train alone, and write the same files.
        raise PopartError(
            f"{count} ranks were started, but MPI joined {joined}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    return MpiRanks(MPI)


class MpiRanks(Ranks):
    """Each exchange starts with the ranks telling one another what they are about to do.

    A process that exits says so in the same way, however it came to exit. The others then get an
    error where they would have waited for ever. One that is killed is for the launcher to notice.
    """

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._world = mpi, mpi.COMM_WORLD.Dup()
        self.index, self.count = self._world.rank, self._world.size
        self._failure: str | None = None
        self._share_cores()
        atexit.register(self._leave)

    def _share_cores(self) -> None:
        neighbours = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        rivals = sum(not own.isdisjoint(cores) for cores in neighbours.allgather(own))
        neighbours.Free()
        threads = getattr(registry.device("cpu"), "threads", 1)
        os.environ.setdefault("POPART_THREADS", str(max(threads // rivals, 1)))

    def _agree(self, intent: int, size: int = 0) -> None:
        if self._failure is None:
            intents = np.empty((self.count, 2), np.int64)
            self._world.Allgather(np.array([intent, size], np.int64), intents)
            if (intents == intents[0]).all():
                return
            left = np.flatnonzero(intents[:, 0] == _LEAVING)
            self._failure = (
                f"rank {left[0]} has exited, and the others cannot go on without it"
                if left.size
                else "the ranks are out of step: each must make the same calls on the same model"
            )
        if intent != _LEAVING:
            raise PopartError(self._failure)

    def _leave(self) -> None:
        if not self._mpi.Is_finalized():
            self._agree(_LEAVING)

    def sum(self, data: NDArray) -> NDArray:
        self._agree(_SUM, data.nbytes)
        total = np.empty(data.shape, data.dtype)
        self._world.Allreduce(np.ascontiguousarray(data), total)
        return total

    def gather(self, data: NDArray) -> NDArray:
        self._agree(_GATHER, data.nbytes)
        gathered = np.empty((self.count, *data.shape), data.dtype)
        self._world.Allgather(_bytes(np.ascontiguousarray(data)), _bytes(gathered))
        return gathered

    def broadcast(self, data: NDArray) -> NDArray:
        self._agree(_BROADCAST, data.nbytes)
        shared = np.array(data, order="C")
        self._world.Bcast(_bytes(shared))
        return shared

    def on_first(self, action: Callable[[], object]) -> None:
        self._agree(_ACTION)
        failed = np.array(True)
        try:
            if self.index == 0:
                action()
            failed = np.array(False)
        finally:
            failed = self.broadcast(failed)
        if failed:
            raise PopartError("rank 0 failed at what it does for all ranks, such as writing a file")


def _bytes(data: NDArray) -> NDArray:
    """MPI knows no half-precision types."""
    return data.reshape(-1).view(np.uint8)
