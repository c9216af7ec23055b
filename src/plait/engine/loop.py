"""The engine's side of a link: loads the model, then obeys commands and steps until told to stop."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from queue import Empty, SimpleQueue

import torch

from plait.cache.manager import CacheManager
from plait.config.blueprint import Blueprint
from plait.engine.core import Core
from plait.engine.guides import Guides
from plait.protocol import messages
from plait.protocol.errors import ConfigError
from plait.protocol.messages import Command, Event, Failed, Flushed, Load, Progress, Ready
from plait.protocol.request import Output
from plait.runner.failure import lack_of_memory
from plait.runner.load import load_runner
from plait.runner.runner import Runner
from plait.runner.team import Team
from plait.runner.threads import release_team, thread_count
from plait.scheduler.scheduler import Scheduler
from plait.state.ranks import ALONE

_IDLE_SECONDS, _COMPILING_SECONDS = 0.25, 0.002


def run_engine(
    blueprint: Blueprint,
    inbox: SimpleQueue[Command],
    send: Callable[[Event], None],
    wait: Callable[[], None] = lambda: None,
    beside_server: bool = False,
) -> None:
    def lose(failure: Failed) -> None:
        send(failure)
        inbox.put(messages.Stop())

    def run() -> None:
        runner = load_runner(blueprint, rehearsed=True, wait=wait, ranks=team.gather(wait) if team else ALONE)
        core = core_for(runner, not config.disable_radix_cache, team=team)
        send(Ready(runner.limits, str(runner.device)))
        started.set()
        with torch.inference_mode(), closing(core.guides):
            _serve(core, inbox, send)

    config, team, started = blueprint.config, None, threading.Event()
    try:
        _take_threads(beside_server, config.tp_size)
        team = Team(blueprint, lose) if config.tp_size > 1 else None
        run()
    except (ConfigError, CancelledError) as error:
        send(Failed(str(error), refused=True))
    except Exception as error:
        if not (team and team.explains(error)):
            send(lack_of_memory(error, started.is_set()) or _fault(error))
    finally:
        if team:
            team.close()


def _fault(error: Exception) -> Failed:
    logging.getLogger(__name__).exception("The engine failed.")
    return Failed(f"The engine failed with {type(error).__name__}: {error}")


def _take_threads(beside_server: bool, ranks: int) -> None:
    if (threads := thread_count(usual := torch.get_num_threads(), beside_server, ranks=ranks)) != usual:
        torch.set_num_threads(threads)
        if ranks > 1:  # that is also the count of every thread that starts later, until another thread sets its own
            with ThreadPoolExecutor(1) as other:
                other.submit(torch.set_num_threads, usual)


def core_for(
    runner: Runner,
    share_prefixes: bool = True,
    clock: Callable[[], float] = time.perf_counter,
    team: Team | None = None,
) -> Core:
    scheduler = Scheduler(CacheManager(runner.arena.plan, runner.limits.slabs), runner.limits, share_prefixes)
    return Core(scheduler, team.lead(runner) if team else runner, clock, Guides(runner.device, runner.limits))


def _serve(core: Core, inbox: SimpleQueue[Command], send: Callable[[Event], None]) -> None:
    scheduler, guides, pool = core.scheduler, core.guides, core.scheduler.cache.pool

    def report(outputs: list[Output]) -> None:
        waiting = len(scheduler.waiting) + len(guides.compiling)
        load = Load(len(scheduler.running), waiting, pool.held_bytes, scheduler.used_rows, guides.followed)
        send(Progress(outputs, load, pool.slabs - pool.free_slabs))

    while True:
        if not scheduler.busy:
            release_team()
        patience = 0 if scheduler.busy else _COMPILING_SECONDS if guides.compiling else _IDLE_SECONDS
        for command in _commands(inbox, patience):
            match command:
                case messages.Submit(requests):
                    for request in requests:
                        core.add(request)
                case messages.Abort(keys, reported):
                    if (outputs := core.abort(keys)) and reported:
                        report(outputs)
                case messages.Vocabulary():
                    guides.vocabulary = command
                case messages.Flush(key):
                    report(core.drain())
                    if not scheduler.busy:
                        scheduler.cache.flush()
                    send(Flushed(key, not scheduler.busy))
                case messages.Stop():
                    core.drain()
                    return
        report(core.step())


def _commands(inbox: SimpleQueue[Command], seconds: float) -> Iterator[Command]:
    try:
        yield inbox.get(block=seconds > 0, timeout=seconds)
        while True:
            yield inbox.get_nowait()
    except Empty:
        return
