"""What a GPU's start needs and can do outside the interpreter's lock, begun while torch is still to be imported."""

import ctypes
import threading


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
        index, handle = int(device.partition(":")[2] or 0), ctypes.c_int()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(handle), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), handle)

    for job in (make_context, triton_key):
        threading.Thread(target=job, name="plait-early").start()
