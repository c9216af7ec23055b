"""Ranks as a process group of their own, so that the caller's use of `torch.distributed` is left alone."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

dist: Any = torch.distributed  # whose back ends have no public types

_MEETING = timedelta(minutes=1)  # from when all have arrived
_BACKSTOP = timedelta(days=1)  # the first rank's watchdog gives up far sooner, and a suspended engine must survive
# Or torch would end the caller's whole process when a rank is lost.
_QUIET_NCCL = dict.fromkeys(
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT"), "0"
)


class RankLostError(RuntimeError):
    """A collective failed."""


@dataclass(frozen=True, eq=False)
class Wait:
    allowed: float  # seconds that it may take even if no rank is late


class Group:
    """They meet through a file. gloo, on loopback, serves the host, and the device too unless there is NCCL."""

    def __init__(self, file: str, index: int, count: int, nccl: torch.device | None, check: Callable[[], None]) -> None:
        """`check` may raise, to give up on those that have not come."""
        self.index, self.count, self.capturable = index, count, nccl is not None
        self.wait: Wait | None = None  # what this rank is held up by, for a watchdog
        store = dist.FileStore(file, count)
        store.set(f"arrived/{index}", "")
        while not store.check([f"arrived/{other}" for other in range(count)]):
            check()
            time.sleep(0.02)
        self._host = _gloo(dist.PrefixStore("host", store), index, count)
        self._device = _nccl(dist.PrefixStore("device", store), index, count, nccl) if nccl else self._host
        self._sum, self._first = dist.AllreduceOptions(), dist.BroadcastOptions()
        self._all = dist.distributed_c10d.AllgatherOptions()
        for options in (self._sum, self._first, self._all) if nccl else ():
            options.asyncOp = False  # on the caller's stream, with no events to and from another
        self.least(0)  # after which none of them needs the file

    def reduce(self, part: Tensor) -> Tensor:
        self._call(self._device.allreduce, [part := part.contiguous()], self._sum)
        return part

    def gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty(self.count, *part.shape)
        if self.capturable:
            self._call(self._device._allgather_base, parts, part.contiguous(), self._all)
        else:
            self._call(self._device.allgather, [list(parts)], [part.contiguous()], self._all)
        return parts

    def broadcast(self, own: Tensor) -> Tensor:
        self._call(self._device.broadcast, [own := own.contiguous()], self._first)
        return own

    def least(self, number: int) -> int:
        self._call(self._host.allreduce, [numbers := torch.tensor([number])], dist.ReduceOp.MIN)
        return int(numbers)

    @contextmanager
    def waiting(self, allowed: float) -> Iterator[None]:
        outer, self.wait = self.wait, Wait(allowed)
        try:
            yield
        finally:
            self.wait = outer and Wait(outer.allowed)

    def abort(self) -> threading.Thread:
        """Ends NCCL's kernels, which would wait for ever for a lost rank. The thread lasts while graphs hold any."""
        thread = threading.Thread(target=self._device.abort if self.capturable else None, daemon=True)
        thread.start()
        return thread

    def _call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            if (work := collective(*arguments)) is not None:  # NCCL has only queued a kernel
                with self.waiting(0):
                    work.wait()
        except RuntimeError as error:
            raise RankLostError(str(error)) from None


def _gloo(store: Any, index: int, count: int) -> Any:
    kind = dist.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._timeout = [kind.create_device(hostname="127.0.0.1")], _MEETING
    group = kind(store, index, count, options)
    group._set_default_timeout(_BACKSTOP)
    return group


def _nccl(store: Any, index: int, count: int, device: torch.device) -> Any:
    with _variables(_QUIET_NCCL):
        group = dist.ProcessGroupNCCL(store, index, count, _BACKSTOP)
    group.allreduce([torch.zeros(1, device=device)]).wait()  # its buffers are then no part of the free memory
    torch.cuda.synchronize(device)
    return group


@contextmanager
def _variables(defaults: Mapping[str, str]) -> Iterator[None]:
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
