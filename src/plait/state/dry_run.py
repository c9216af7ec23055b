"""Runs code without its Triton kernels, to learn which it needs and compile those side by side."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from plait.config.logs import Meter

_MOST_THREADS = 16  # a part of each compilation holds the interpreter's lock
_ZEROS: dict[Any, Any] = {torch.Tensor.new_empty: torch.Tensor.new_zeros, torch.empty_like: torch.zeros_like}
_TURN = threading.Lock()
_THREAD = threading.local()


def is_dry() -> bool:
    return getattr(_THREAD, "dry", False)


@contextmanager
def dry_run() -> Iterator[None]:
    """This thread's kernels are not launched, and are all loaded when it ends. Torch's own operations still run."""
    import triton

    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    needed: dict[tuple[Any, ...], Any] = {}

    def note(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        if not (is_dry() and kernel.__module__.startswith("plait.")):  # such as another engine's
            return launch(kernel, *args, grid=grid, warmup=warmup, **options)
        # Triton would describe and hash a kernel anew at every launch until it is compiled.
        _, specialization, rest = kernel.device_caches[device][-1](*args, **options)
        if (key := (id(kernel), *specialization, *rest.items())) not in needed:
            needed[key] = launch(kernel, *args, grid=grid, warmup=True, **options)
        return None

    def build(kernel: Any) -> Any:
        with suppress(Exception):  # it is raised again by the launch that needs the kernel
            kernel = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
            driver.launcher_cls(kernel.src, kernel.metadata)  # which leaves its C module in Triton's cache
            return kernel

    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, "plait-compile", driver.set_current_device, (device,))
    with _TURN, pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        # Triton's own hooks can skip a launch only while its kernel is not yet compiled.
        launch, triton.JITFunction.run, _THREAD.dry = triton.JITFunction.run, note, True
        try:
            with _Zeroed():
                yield
        finally:
            triton.JITFunction.run, _THREAD.dry = launch, False
        meter = Meter(f"Compiling {len(needed)} kernels", len(needed))
        built = []
        for kernel in pool.map(build, needed.values()):
            built.append(kernel)
            meter.advance()
        # Triton's launchers are modules of one name, so of two that are loaded at once, one may get the other's code.
        for kernel in filter(None, built):
            with suppress(Exception):
                kernel._init_handles()


class _Zeroed(TorchFunctionMode):
    """In this thread, what a kernel would have written reads as padding, so torch can index with it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ZEROS.get(func, func)(*args, **kwargs or {})
