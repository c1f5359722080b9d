"""Which data-parallel place this process has, and whether the ranks agree on the data."""

import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from vstream.errors import StateError
from vstream.index.catalog import Catalog
from vstream.plan import state
from vstream.plan.plan import Plan, Position

# SLURM_NTASKS is not here: it is also set for a lone process in an sbatch script.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMI_RANK", "PMI_SIZE"),
)
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_SAME_STATE = "Every rank must load the same state, before its first loop."
_made_at: Counter[str] = Counter()


class Place(NamedTuple):
    rank: int
    world_size: int
    group: str = ""  # tells one explicit process group from another


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_place() -> Place:
    if _initialized():
        return Place(dist.get_rank(), dist.get_world_size())
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name) for name in names)
        if rank is None or size is None:
            continue
        if not (rank.isdigit() and size.isdigit() and int(rank) < int(size)):
            raise ValueError(
                f"{names[0]}={rank!r} and {names[1]}={size!r} name no rank. Correct them, or call "
                ".split(rank=..., world_size=...)."
            )
        return Place(int(rank), int(size))
    return Place(0, 1)


def group_place(group: Any) -> Place:
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("this process is not in the group given to .split")
    return Place(rank, dist.get_world_size(group), str(dist.get_global_rank(group, 0)))


def ranks_on_this_node() -> int:
    sizes = (os.environ.get(name, "") for name in _LOCAL_SIZES)
    return next((int(size) for size in sizes if size.isdigit() and int(size)), 1)


class Agreement:
    """Compares facts between ranks through torch's store. Nobody waits for anybody.

    The same loader is known on every rank by the line that made it, so that some ranks may make
    other loaders too.
    """

    def __init__(self, caller: FrameType, place: Place | None) -> None:
        site = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
        if place is None or place.world_size > 1:
            _made_at[site] += 1
        self._name = f"{site}#{_made_at[site]}"

    def check_data(self, place: Place, plan: Plan, catalog: Catalog) -> None:
        facts = state.identity(plan, catalog)
        facts |= {"batch_sizes": list(plan.batch_sizes), "tail": plan.tail, "lanes": plan.lanes}
        remedy = (
            "All ranks need the same data, options and seed (not seed + rank): vstream gives each "
            "its own samples."
        )
        self._compare(place, "data", facts, remedy)

    def check_loaded(self, place: Place, position: Position) -> None:
        self._compare(place, "loaded", asdict(position), _SAME_STATE)

    def check_none_loaded(self, place: Place) -> None:
        if (store := _store(place)) is not None and store.check([self._key(place, "loaded")]):
            raise StateError(
                f"Another rank has loaded a state; rank {dist.get_rank()} has not. {_SAME_STATE}"
            )

    def _compare(self, place: Place, topic: str, facts: dict[str, Any], remedy: str) -> None:
        if (store := _store(place)) is None:
            return
        mine = json.dumps([dist.get_rank(), facts])
        first, theirs = json.loads(store.compare_set(self._key(place, topic), "", mine))
        if changed := state.differences(facts, theirs, f"on rank {first}"):
            raise StateError(f"Rank {dist.get_rank()} disagrees with another: {changed}. {remedy}")

    def _key(self, place: Place, topic: str) -> str:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return f"vstream/{attempt}/{self._name}/{place.world_size}/{place.group}/{topic}"


def _store(place: Place) -> Any:
    shared = place.world_size > 1 and _initialized()
    return dist.distributed_c10d._get_default_store() if shared else None
