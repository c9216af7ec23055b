"""Streams tensors from their files to a GPU: threads read ahead into pinned buffers while earlier ones are copied."""

import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import tee
from pathlib import Path

import torch
from torch import Tensor

from plait.checkpoint.files import Slice, damaged

_THREADS, _BUFFERS, _PIECE_BYTES = 8, 32, 4 << 20


def streamed(slices: Iterable[Slice], device: torch.device) -> Generator[Tensor, None, None]:
    """Each slice on the device, in its file's type. All bytes between its first and last are read."""
    ahead, spans = tee(map(_span, slices))
    pieces = ((path, at, min(end - at, _PIECE_BYTES)) for path, first, end, _ in ahead for at in _starts(first, end))
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    reads: deque[tuple[Tensor, Future[None]]] = deque()
    pool = ThreadPoolExecutor(_THREADS, "plait-read", torch.cuda.set_device, (stream.device_index if stream else -1,))
    with ExitStack() as files, pool:
        opened = cache(lambda path: files.enter_context(open(path, "rb", buffering=0)).fileno())

        def refill(buffer: Tensor, copied: torch.cuda.Event | None) -> None:
            if piece := next(pieces, None):
                path, offset, size = piece
                room = buffer.numpy().data[:size]
                reads.append((buffer, pool.submit(_read, path, opened(path), offset, room, copied)))

        for buffer in torch.empty(_BUFFERS, _PIECE_BYTES, dtype=torch.uint8, pin_memory=stream is not None):
            refill(buffer, None)
        for _, first, end, outline in spans:
            data = torch.empty(end - first, dtype=torch.uint8, device=device)
            for at in _starts(0, len(data)):
                (buffer, read), part = reads.popleft(), data[at : at + _PIECE_BYTES]
                read.result()
                part.copy_(buffer[: len(part)], non_blocking=True)
                refill(buffer, None if stream is None else stream.record_event())
            yield data.view(outline.dtype).as_strided(outline.shape, outline.stride())


def _starts(first: int, end: int) -> range:
    return range(first, end, _PIECE_BYTES)


def _span(wanted: Slice) -> tuple[Path, int, int, Tensor]:
    """Its file, where it begins and ends there, and its shape and strides."""
    stored, index = wanted
    outline = stored.outline()[index]
    first = stored.offset + int(outline.storage_offset()) * outline.itemsize
    last = sum((size - 1) * stride for size, stride in zip(outline.shape, outline.stride(), strict=True))
    return stored.path, first, first + (last + 1) * outline.itemsize * (outline.numel() > 0), outline


def _read(path: Path, file: int, offset: int, room: memoryview, copied: torch.cuda.Event | None) -> None:
    if copied is not None:
        copied.synchronize()
    try:
        while room:
            if not (count := os.preadv(file, [room], offset)):
                raise damaged(path, "it ends too soon")
            room, offset = room[count:], offset + count
    except OSError as error:
        raise damaged(path, error) from None
