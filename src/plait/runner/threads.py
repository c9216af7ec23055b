"""Lets the engine's thread and its callers take turns with the CPU's cores.

Each thread that runs a parallel torch op keeps its own team of OpenMP threads. While the teams together outnumber
the cores, GNU OpenMP puts them to sleep between ops, which halves the rate of decoding.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache

_SOFT_PAUSE = 1


def release_team() -> None:
    """Ends the calling thread's team, if it has one. Its next parallel op starts another."""
    if pause := _find_pause():
        pause(_SOFT_PAUSE)


@cache
def _find_pause() -> Callable[[int], int] | None:
    """Needs torch to have been imported, which loads the library."""
    try:
        return ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):  # another OpenMP, or none
        return None
