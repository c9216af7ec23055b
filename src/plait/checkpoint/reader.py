"""Streams tensors from their files to a GPU: threads read ahead, each through a pinned buffer of its own."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from plait.checkpoint.files import Slice, damaged

THREADS, PIECE_BYTES = 12, 8 << 20
_BATCH_BYTES, _AHEAD_BYTES, _ALIGNMENT = 64 << 20, 256 << 20, 256

Span = tuple[Path, int, range, Tensor]  # a slice's file, its offset there, its bytes in a batch, its shape and strides


def streamed(slices: Iterable[Slice], device: torch.device) -> Generator[Tensor, None, None]:
    """Each slice on the device, in its file's type. All bytes between its first and last are read."""
    gpu, own = device.type == "cuda", threading.local()
    # All work is on the caller's stream. The other only has the allocator keep batches from leaving holes in weights.
    stream, aside = (torch.cuda.current_stream(device), torch.cuda.Stream(device)) if gpu else (None, None)
    loads: deque[tuple[Tensor, list[Span], list[Future[None]]]] = deque()

    @torch.inference_mode()
    def copy_piece(data: Tensor, start: int, batch: list[Span], files: list[int]) -> None:
        if not hasattr(own, "buffer"):
            if stream is not None:
                torch.cuda.set_device(stream.device_index)
                torch.cuda.set_stream(stream)
            own.buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=gpu)
            own.room = own.buffer.numpy().data
        stop = min(start + PIECE_BYTES, data.numel())
        for (path, offset, place, _), file in zip(batch, files, strict=True):
            if (first := max(start, place.start)) < (end := min(stop, place.stop)):
                _read(path, file, offset + first - place.start, own.room[first - start : end - start])
        data[start:stop].copy_(own.buffer[: stop - start])  # waiting takes far less time than reading, and no event

    with ExitStack() as stack:
        opened = cache(lambda path: stack.enter_context(open(path, "rb", buffering=0)).fileno())
        pool = ThreadPoolExecutor(THREADS, "plait-read")
        try:
            for batch, size in _batches(slices):
                with torch.cuda.stream(aside):
                    data = torch.empty(size, dtype=torch.uint8, device=device)
                files = [opened(path) for path, *_ in batch]
                pieces = [pool.submit(copy_piece, data, start, batch, files) for start in range(0, size, PIECE_BYTES)]
                loads.append((data, batch, pieces))
                while sum(load[0].numel() for load in loads) - loads[0][0].numel() >= _AHEAD_BYTES:
                    yield from _arrived(*loads.popleft())
            while loads:
                yield from _arrived(*loads.popleft())
        finally:
            pool.shutdown(cancel_futures=True)


def _batches(slices: Iterable[Slice]) -> Iterator[tuple[list[Span], int]]:
    """Slices laid end to end, and their bytes, so that a small one needs no copy or hand-over of its own."""
    batch, size = list[Span](), 0
    for stored, index in slices:
        outline = stored.outline()[index]
        last = sum((length - 1) * stride for length, stride in zip(outline.shape, outline.stride(), strict=True))
        place = range(size, size + (last + 1) * outline.itemsize * (outline.numel() > 0))
        batch.append((stored.path, stored.offset + int(outline.storage_offset()) * outline.itemsize, place, outline))
        if (size := place.stop + -place.stop % _ALIGNMENT) >= _BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    yield batch, size


def _arrived(data: Tensor, batch: list[Span], pieces: list[Future[None]]) -> Iterator[Tensor]:
    for piece in reversed(pieces):  # so that this thread is seldom woken twice
        piece.result()
    for _, _, place, outline in batch:
        yield data.view(outline.dtype).as_strided(outline.shape, outline.stride(), place.start // outline.itemsize)


def _read(path: Path, file: int, offset: int, room: memoryview) -> None:
    try:
        while room:
            if not (count := os.preadv(file, [room], offset)):
                raise damaged(path, "it ends too soon")
            room, offset = room[count:], offset + count
    except OSError as error:
        raise damaged(path, error) from None
