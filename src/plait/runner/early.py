"""Shortens the seconds in which torch is imported, and begins beside them what needs no interpreter lock."""

import ctypes
import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make millions of lasting objects, which it would walk again and again."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            if not gc.get_freeze_count():  # these two make all objects old without walking them
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextmanager
def brief_spinning() -> Iterator[None]:
    """For torch's import, when GNU OpenMP reads how long idle threads spin.

    By default that is milliseconds, on the very core that a teammate or the server is waiting for.
    """
    unset = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if unset:
        os.environ["GOMP_SPINCOUNT"] = "1000"
    try:
        yield
    finally:
        if unset:
            os.environ.pop("GOMP_SPINCOUNT", None)


def wake_gpu(device: str) -> None:
    """Failures are left for torch and Triton to meet and explain."""
    if device == "cpu":
        return
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        from triton.runtime.cache import triton_key  # a hash of Triton's own files, which it keeps
    except (OSError, ImportError):
        return

    def make_context() -> None:
        """The one that torch will use."""
        from importlib.metadata import version

        if version("torch").endswith("+cpu"):
            return
        index, handle = int(device.partition(":")[2] or 0), ctypes.c_int()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(handle), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), handle)

    for job in (make_context, triton_key):
        threading.Thread(target=job, name="plait-early").start()
