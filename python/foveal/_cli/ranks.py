"""Under MPI's launcher, rank 0 runs the command, and the others only their share of a model."""

import functools
import os
from collections.abc import Callable
from typing import Any

import foveal
from foveal import _native
from foveal._cli.display import note
from foveal._cli.loading import Loading


def launched() -> bool:
    """By Open MPI, or by MPICH and its kin."""
    return any(os.environ.get(name, "1") != "1" for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))


def speaker() -> str:
    """Begins a message of failure."""
    rank = os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK"))
    return f"foveal, rank {rank}" if launched() else "foveal"


def shared(command: Callable[..., None]) -> Callable[..., None]:
    """A rank that raises ends without leaving the cluster, which aborts the whole job."""

    @functools.wraps(command)
    def run(*, model: str, loading: Loading, **flags: Any) -> None:
        if not launched():
            return command(model=model, loading=loading, **flags)
        cluster = _native.join_cluster()
        loading.threads = loading.threads or _own_threads(cluster.ranks_here)
        if cluster.rank == 0:
            note(f"split among {cluster.ranks} ranks")
            command(model=model, loading=loading, **flags)
            cluster.dismiss()
        else:
            loading.follow(model, cluster)
        return cluster.leave()

    return run


def _own_threads(ranks_here: int) -> int:
    """Ranks that are not bound to cores of their own divide the machine's."""
    bound = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) != os.cpu_count()
    chosen = bound or bool(os.environ.get("FOVEAL_THREADS"))
    return foveal.threads() if chosen else max(foveal.threads() // ranks_here, 1)
