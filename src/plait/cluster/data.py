"""A batch job on Ray Data. The command's own node reads and writes the files, and the rows pass through the engines."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import pyarrow
import ray
from ray.data import ActorPoolStrategy, Dataset, Datasource, ReadTask, read_datasource
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data.block import BlockMetadata

from plait.batch.rows import Row, Source
from plait.batch.worker import Worker, start_engine
from plait.cluster.connect import connect
from plait.cluster.machine import check_placement, share_machine
from plait.config.engine import EngineConfig
from plait.protocol.errors import ConfigError, EngineError, PlaitError, cause_of

# A chunk is one of Ray's rows, blocks and tasks. It ends with its slowest row, so an engine works on many at once.
_CHUNKS_AT_ONCE, _CHUNKS_A_BATCH = 16, 4
_CHUNK_CHARACTERS = 4 << 20
_WATCH_SECONDS = 1
_PATHS = ("model_path", "tokenizer_path", "speculative_draft_model_path", "chat_template", "download_dir")


def answer_on_ray(
    address: str | None,
    dp_size: int | None,
    config: EngineConfig,
    source: Source,
    skipped: int,
    write: Callable[[bytes], None],
) -> None:
    """Answers the rows after the `skipped` first. With no address, Ray is started on this machine."""
    check_placement(config)
    # Ray's workers start in another folder.
    paths = {name: os.path.abspath(path) for name in _PATHS if os.path.exists(path := getattr(config, name) or "")}
    config, source = msgspec.structs.replace(config, **paths), replace(source, path=source.path.absolute())
    lost = ""
    while True:
        # Each attempt is a job of its own to Ray, which ends the engines of the one before, and frees their devices.
        with _connected(address, config, dp_size) as fitted:
            try:
                for line in _lines(fitted, dp_size, source, skipped, lost):
                    write(line)
                    skipped += 1
                return
            except _NodeLostError as error:
                lost = str(error)


@contextmanager
def _connected(address: str | None, config: EngineConfig, dp_size: int | None) -> Iterator[EngineConfig]:
    """Gives each engine's config."""
    if address is None:
        with share_machine(config, dp_size or 1) as fitted:
            yield fitted
    else:
        with connect(address):
            yield config


def _lines(config: EngineConfig, dp_size: int | None, source: Source, skipped: int, lost: str) -> Iterator[bytes]:
    """One attempt, on the nodes that live now. `lost` says what ended the one before."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    try:
        engines, cpus, gpus = divide_nodes([node["Resources"] for node in nodes], config, dp_size, or_fewer=bool(lost))
    except ConfigError:
        if lost:
            raise EngineError(f"{lost}, and no other has room for an engine; add one.") from None
        raise
    if lost:
        print(f"{lost}; going on from row {skipped + 1:,} with {engines} engine{'s' * (engines > 1)}.", file=sys.stderr)
    watch = _Watch([node for node in nodes if node["Resources"].get("GPU" if gpus else "CPU", 0) >= (gpus or cpus)])
    rows = -(-(config.max_running_requests or (256 if gpus else 64)) // _CHUNKS_A_BATCH)
    chunks = _dataset(source, skipped, rows, watch).map_batches(
        BatchEngine,
        fn_constructor_args=(msgspec.structs.replace(config, device="cuda" if gpus else "cpu"), source),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=cpus,
        num_gpus=gpus,
        compute=ActorPoolStrategy(
            size=engines,
            max_concurrent_calls_per_actor=_CHUNKS_AT_ONCE,
            max_tasks_in_flight_per_actor=_CHUNKS_AT_ONCE,
        ),
    )
    try:
        for bundle in chunks.iter_internal_ref_bundles():
            for chunk in (chunk for block in bundle.block_refs for chunk in watch.fetch(block).to_pylist()):
                yield from chunk["lines"].encode().splitlines(keepends=True)
                if chunk["failure"]:
                    raise (ConfigError if chunk["refused"] else EngineError)(chunk["failure"])
    except ray.exceptions.RayError as error:
        raise EngineError(f"Ray gave up ({cause_of(getattr(error, 'cause', error))})") from None


class _NodeLostError(Exception):
    pass


class _Watch:
    """Over the nodes that can hold an engine. Ray would wait for good for room to start a dead node's engine again."""

    def __init__(self, nodes: list[dict[str, Any]]) -> None:
        self._ids, self._due = {node["NodeID"] for node in nodes}, 0.0

    def check(self) -> None:
        if time.monotonic() >= self._due:
            for node in ray.nodes():
                if node["NodeID"] in self._ids and not node["Alive"]:
                    raise _NodeLostError(f"The node at {node['NodeManagerAddress']} was lost")
            self._due = time.monotonic() + _WATCH_SECONDS

    def fetch(self, block: Any) -> Any:
        """A finished block may have gone with its node."""
        while not ray.wait([block], timeout=_WATCH_SECONDS)[0]:
            self.check()
        return ray.get(block)


def divide_nodes(
    nodes: list[dict[str, float]], config: EngineConfig, dp_size: int | None, or_fewer: bool = False
) -> tuple[int, int, int]:
    """The number of engines, and each one's CPUs and GPUs, which must be on one node."""
    on_gpus = config.device == "cuda" or (config.device == "auto" and any(node.get("GPU") for node in nodes))
    kind, least = "GPU" if on_gpus else "CPU", config.tp_size
    counts = [int(node.get(kind, 0)) for node in nodes]

    def fitting(each: int) -> int:
        return sum(count // each for count in counts)

    engines = dp_size or (fitting(least) if on_gpus else sum(count >= least for count in counts))
    if or_fewer:
        engines = min(engines, fitting(least))
    if not 0 < engines <= fitting(least):
        raise ConfigError(
            f"The cluster has room for {fitting(least)} engines of {least} {kind} each, and the job needs "
            f"{engines or 1}; add nodes, or lower --dp-size or --tp-size."
        )
    if on_gpus:
        return engines, 0, least
    return engines, max(each for each in range(least, max(counts) + 1) if fitting(each) >= engines), 0


class BatchEngine:
    """The actor. Its failures travel as data, so that they reach the user in order and in their own words."""

    def __init__(self, config: EngineConfig, source: Source) -> None:
        self._worker: Worker | PlaitError
        try:
            self._worker = Worker(start_engine(config), source.model, source.style)
        except PlaitError as error:
            self._worker = error

    async def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        lines, failure = list[bytes](), None
        try:
            if isinstance(self._worker, PlaitError):
                raise self._worker
            await self._worker.answer([Row(*row) for row in json.loads(batch["rows"][0].as_py())], lines.append)
        except PlaitError as error:
            failure = error
        ending = {"failure": [str(failure or "")], "refused": [isinstance(failure, ConfigError)]}
        return pyarrow.table({"lines": [b"".join(lines).decode()], **ending})


class _Input(Datasource):  # type: ignore[misc]
    supports_distributed_reads = False  # which keeps its one task on this node

    def __init__(self, chunks: Callable[[], Iterator[pyarrow.Table]]) -> None:
        super().__init__()
        self._chunks = chunks

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *arguments: Any, **keywords: Any) -> list[ReadTask]:
        return [ReadTask(self._chunks, BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None))]


def _dataset(source: Source, skipped: int, rows: int, watch: _Watch) -> Dataset:
    class Watching(ExecutionCallback):  # type: ignore[misc]
        def on_execution_step(self, executor: Any) -> None:
            watch.check()  # what it raises ends the dataset, and reaches its reader

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = read_datasource(_Input(partial(_chunks, source, skipped, rows)), override_num_blocks=1, num_cpus=0)
    context = dataset.context
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # bytes; or Ray would join chunks
    context.execution_no_progress_timeout_s = -1  # a chunk may take hours, and each engine has a watchdog
    context.enable_progress_bars = False
    context.custom_execution_callback_classes = [Watching]
    return dataset


def _chunks(source: Source, skipped: int, rows: int) -> Iterator[pyarrow.Table]:
    chunk, characters = list[Row](), 0
    for row in islice(source, skipped, None):
        chunk.append(row)
        characters += len(row.body)
        if len(chunk) == rows or characters > _CHUNK_CHARACTERS:
            yield pyarrow.table({"rows": [json.dumps(chunk)]})
            chunk, characters = [], 0
    if chunk:
        yield pyarrow.table({"rows": [json.dumps(chunk)]})
