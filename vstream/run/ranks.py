"""Which data-parallel place this process has, and whether the ranks agree on the data."""

import json
import os
from collections import Counter
from typing import Any, NamedTuple

import torch.distributed as dist

from vstream.errors import StateError
from vstream.plan.state import differences

# SLURM_NTASKS is not here: it is also set for a lone process in an sbatch script.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMI_RANK", "PMI_SIZE"),
)
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_loaders_made: Counter[str] = Counter()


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


def loader_name(call_site: str) -> str:
    """A name that the same loader has on every rank, even if some ranks make other loaders too."""
    _loaders_made[call_site] += 1
    return f"{call_site}#{_loaders_made[call_site]}"


def check_agreement(name: str, place: Place, facts: dict[str, Any]) -> None:
    """Compare `facts` with those of the first rank to get here. Nobody waits for anybody."""
    if place.world_size == 1 or not _initialized():
        return
    store = dist.distributed_c10d._get_default_store()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"vstream/{attempt}/{name}/{place.world_size}/{place.group}"
    first = json.loads(store.compare_set(key, "", json.dumps([dist.get_rank(), facts])))
    if changed := differences(facts, first[1], f"on rank {first[0]}"):
        raise StateError(
            f"Rank {dist.get_rank()} disagrees with another rank: {changed}. All ranks need the "
            "same data, options and seed (not seed + rank): vstream gives each its own samples."
        )
