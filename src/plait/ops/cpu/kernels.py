"""Calls the compiled kernels. A call becomes a job, which joins the tape if one is recording, or else runs."""

import ctypes
import struct
from array import array
from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import Tensor

from plait.ops.cpu.build import BuildError, load_library
from plait.ops.cpu.tape import recording

_REAL, _WORD = struct.Struct("d"), struct.Struct("q")


class Kernels:
    """The library for one kind of tiles."""

    def __init__(self, tiles: str) -> None:
        self._library = load_library(tiles)
        run = self._library.plait_run
        run.argtypes, run.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2, None
        self._run = partial(run, *_openmp())
        self.constant = cache(lambda name: ctypes.c_int64.in_dll(self._library, f"plait_{name}").value)
        self._address = cache(lambda name: ctypes.cast(self._library[f"plait_{name}"], ctypes.c_void_p).value or 0)

    def __call__(self, name: str, tasks: int, *arguments: object) -> None:
        """`arguments` fill the kernel's struct in order: tensors as addresses, None as 0, and tuples field by field."""
        if not tasks:
            return
        job = array("q", [self._address(name), tasks, size := self.constant(f"{name}_bytes") // 8])
        _append(job, arguments)
        assert len(job) == 3 + size, name
        if tape := recording():
            tape.add(self.run, job)
        else:
            self.run(job)

    def run(self, jobs: "array[int]") -> None:
        self._run(*jobs.buffer_info(), torch.get_num_threads())

    def input_bytes(self, matrix: Iterable[int]) -> int:
        """Of a row of inputs in the form that this packed matrix wants."""
        return int(self._library.plait_input_bytes(array("q", matrix).tobytes()))


def _append(words: "array[int]", values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, int):
            words.append(value)
        elif isinstance(value, tuple):
            _append(words, value)
        elif isinstance(value, Tensor):
            words.append(value.data_ptr())
        else:
            words.append(0 if value is None else _WORD.unpack(_REAL.pack(value))[0])


def _openmp() -> list[int | None]:
    """Torch's own, whichever it is. With a second team of threads beside that one, both would be slower."""
    loaded = ctypes.CDLL(torch._C.__file__)
    try:
        return [ctypes.cast(loaded[name], ctypes.c_void_p).value for name in ("GOMP_parallel", "omp_get_thread_num")]
    except AttributeError:
        raise BuildError("this build of torch has no OpenMP") from None
