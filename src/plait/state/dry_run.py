"""Runs code without its Triton kernels, to learn which it needs and compile those side by side."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from plait.config.logs import Meter

_MOST_THREADS = 16  # a part of each compilation holds the interpreter's lock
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
        if not kernel.__module__.startswith("plait."):
            return launch(kernel, *args, grid=grid, warmup=warmup, **options)
        # Triton would describe and hash a kernel anew at every launch until it is compiled.
        _, specialization, rest = kernel.device_caches[device][-1](*args, **options)
        if (key := (id(kernel), *specialization, *rest.items())) not in needed:
            needed[key] = launch(kernel, *args, grid=grid, warmup=True, **options)
        return None

    def load(kernel: Any) -> None:
        with suppress(Exception):  # it is raised again by the launch that needs the kernel
            (kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel)._init_handles()

    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, "plait-compile", driver.set_current_device, (device,))
    with _TURN, pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        launch = triton.JITFunction.run
        with ExitStack() as stack:
            stack.callback(setattr, _THREAD, "dry", False)
            _THREAD.dry = True
            stack.enter_context(_diverted(triton.JITFunction, "run", note))
            # What a kernel would have written then reads as padding, so torch can index with it.
            stack.enter_context(_diverted(torch.Tensor, "new_empty", torch.Tensor.new_zeros))
            stack.enter_context(_diverted(torch, "empty_like", torch.zeros_like))
            yield
        meter = Meter(f"Compiling {len(needed)} kernels", len(needed))
        for _ in pool.map(load, needed.values()):
            meter.advance()


@contextmanager
def _diverted(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Other threads, such as another engine's, still reach the real function."""
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (stand_in if is_dry() else real)(*args, **options))
    try:
        yield
    finally:
        setattr(owner, name, real)
