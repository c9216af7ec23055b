"""How many threads compute on a CPU, and how the engine's thread and its callers take turns with the cores."""

import ctypes
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_ENOUGH_TO_SPARE_ONE = 8
_SOFT_PAUSE = 1


def thread_count(usual: int, beside_server: bool, root: Path = Path("/"), ranks: int = 1) -> int:
    """Torch's `usual` number knows nothing of a container's quota, and threads past that only hold up the others."""
    if os.environ.get("OMP_NUM_THREADS"):
        return max(usual // ranks, 1)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min([allowed, *_quotas(root)])
    return max(min(usual, cores - (beside_server and cores >= _ENOUGH_TO_SPARE_ONE)) // ranks, 1)


def _quotas(root: Path) -> Iterator[int]:
    """In cores, of the process's control groups and those above them, in both versions of the interface."""
    groups = [Path()]
    with suppress(OSError):
        lines = (line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines())
        groups += [Path(path.lstrip("/")) for _, names, path in lines if not names or "cpu" in names.split(",")]
    for group in {above for own in groups for above in (own, *own.parents)}:
        for mount, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with suppress(OSError, ValueError):  # "max" is no limit, nor is -1
                folder = root / "sys/fs/cgroup" / mount / group
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def release_team() -> None:
    """Ends the calling thread's team, if it has one. Its next parallel op starts another.

    Each thread that runs a parallel op keeps its own team of OpenMP threads. While the teams together outnumber the
    cores, GNU OpenMP puts them to sleep between ops, which halves the rate of decoding.
    """
    if pause := _find_pause():
        pause(_SOFT_PAUSE)


@cache
def _find_pause() -> Callable[[int], int] | None:
    """Needs torch to have been imported, which loads the library."""
    try:
        return ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):  # another OpenMP, or none
        return None
