"""Streams tensors from their files to a GPU: threads read ahead, each through a pinned buffer of its own."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.checkpoint.files import Slice, StoredTensor, damaged

THREADS, PIECE_BYTES = 12, 8 << 20
_BATCH_BYTES, _AHEAD_BYTES, _ALIGNMENT = 64 << 20, 256 << 20, 256

_SHORTEST_RUN = 64  # bytes; a slice that is scattered more finely is read with its gaps


class _Span(NamedTuple):
    stored: StoredTensor
    offset: int  # in the file
    place: range  # its bytes in a batch
    outline: Tensor  # its shape and strides there
    runs: tuple[int, int] | None  # if it has gaps, such as other ranks' columns: each run's bytes, and their stride


def streamed(slices: Iterable[Slice], device: torch.device) -> Generator[Tensor, None, None]:
    """Each slice on the device, in its file's type."""
    gpu, own = device.type == "cuda", threading.local()
    # All work is on the caller's stream. The other only has the allocator keep batches from leaving holes in weights.
    stream, aside = (torch.cuda.current_stream(device), torch.cuda.Stream(device)) if gpu else (None, None)
    loads: deque[tuple[Tensor, list[_Span], list[Future[None]]]] = deque()

    @torch.inference_mode()
    def copy_piece(data: Tensor, start: int, batch: list[_Span], files: list[int]) -> None:
        if not hasattr(own, "buffer"):
            if stream is not None:
                torch.cuda.set_device(stream.device_index)
                torch.cuda.set_stream(stream)
            own.buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=gpu)
            own.room = own.buffer.numpy().data
        stop = min(start + PIECE_BYTES, data.numel())
        for span, file in zip(batch, files, strict=True):
            if (first := max(start, span.place.start)) < (end := min(stop, span.place.stop)):
                read = _read_runs if span.runs else _read
                try:
                    read(span, file, first - span.place.start, own.room[first - start : end - start])
                except (OSError, ValueError) as error:
                    raise damaged(span.stored.path, error) from None
        data[start:stop].copy_(own.buffer[: stop - start])  # waiting takes far less time than reading, and no event

    with ExitStack() as stack:
        opened = cache(lambda path: stack.enter_context(open(path, "rb", buffering=0)).fileno())
        pool = ThreadPoolExecutor(THREADS, "plait-read")
        try:
            for batch, size in _batches(slices):
                with torch.cuda.stream(aside):
                    data = torch.empty(size, dtype=torch.uint8, device=device)
                files = [opened(span.stored.path) for span in batch]
                pieces = [pool.submit(copy_piece, data, start, batch, files) for start in range(0, size, PIECE_BYTES)]
                loads.append((data, batch, pieces))
                while sum(load[0].numel() for load in loads) - loads[0][0].numel() >= _AHEAD_BYTES:
                    yield from _arrived(*loads.popleft())
            while loads:
                yield from _arrived(*loads.popleft())
        finally:
            pool.shutdown(cancel_futures=True)


def _batches(slices: Iterable[Slice]) -> Iterator[tuple[list[_Span], int]]:
    """Slices laid end to end, and their bytes, so that a small one needs no copy or hand-over of its own."""
    batch, size = list[_Span](), 0
    for stored, index in slices:
        in_file = stored.outline()[index]
        outline, runs = _without_gaps(in_file)
        last = sum((length - 1) * stride for length, stride in zip(outline.shape, outline.stride(), strict=True))
        place = range(size, size + (last + 1) * outline.itemsize * (outline.numel() > 0))
        batch.append(
            _Span(stored, stored.offset + int(in_file.storage_offset()) * in_file.itemsize, place, outline, runs)
        )
        if (size := place.stop + -place.stop % _ALIGNMENT) >= _BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    yield batch, size


def _without_gaps(outline: Tensor) -> tuple[Tensor, tuple[int, int] | None]:
    """Of some columns of a matrix, which may lie transposed."""
    if outline.ndim != 2 or 1 not in outline.stride():
        return outline, None
    along = outline.stride().index(1)
    run, stride = outline.shape[along], outline.stride(1 - along)
    if run >= stride or run * outline.itemsize < _SHORTEST_RUN:
        return outline, None
    dense = outline.as_strided(outline.shape, (run, 1) if along else (1, run))
    return dense, (run * outline.itemsize, stride * outline.itemsize)


def _arrived(data: Tensor, batch: list[_Span], pieces: list[Future[None]]) -> Iterator[Tensor]:
    for piece in reversed(pieces):  # so that this thread is seldom woken twice
        piece.result()
    for _, _, place, outline, _ in batch:
        yield data.view(outline.dtype).as_strided(outline.shape, outline.stride(), place.start // outline.itemsize)


def _read(span: _Span, file: int, skipped: int, room: memoryview) -> None:
    while room:
        if not (count := os.preadv(file, [room], span.offset + skipped)):
            raise ValueError("it ends too soon")
        room, skipped = room[count:], skipped + count


def _read_runs(span: _Span, file: int, skipped: int, room: memoryview) -> None:
    """Through a mapping, since a system call for each run would take longer than reading the gaps."""
    assert span.runs
    (run, stride), wanted = span.runs, np.frombuffer(room, np.uint8)
    first, count = skipped // run, -(-(skipped % run + len(room)) // run)
    lead = (offset := span.offset + first * stride) % mmap.ALLOCATIONGRANULARITY
    memory = mmap.mmap(file, lead + (count - 1) * stride + run, access=mmap.ACCESS_READ, offset=offset - lead)
    runs = np.ndarray((count, run), np.uint8, memory, lead, (stride, 1))
    wanted[:] = runs.reshape(-1)[skipped % run :][: len(room)]
