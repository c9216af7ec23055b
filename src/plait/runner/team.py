"""The first rank's side of tensor parallelism: it starts the others, sends them each plan, and watches them."""

import gc
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from tempfile import mkstemp

import msgspec
import torch

from plait.config.blueprint import Blueprint
from plait.config.engine import EngineConfig
from plait.ops.types import Masks
from plait.protocol.errors import ConfigError
from plait.protocol.messages import Failed
from plait.protocol.step import Nodes, StepPlan, StepResult
from plait.runner.children import describe_exit, start_module
from plait.runner.device import rank_device, shares_a_gpu
from plait.runner.pending import PendingStep
from plait.runner.rank import Launch
from plait.runner.runner import Runner
from plait.state.group import Group, RankLostError, Wait

_POLL_SECONDS = 0.1
_LOADING_SECONDS = 300  # of silence; an import from a slow disk stops a rank's heartbeat
_MEETING = Wait(_LOADING_SECONDS)  # NCCL's start has no timeout of its own
_ABORT_SECONDS, _VERDICT_SECONDS = 5, 3
# A GPU's step cannot be told from its wait for another's, so it has so long, and so much more for each token.
_STEP_SECONDS, _TOKEN_SECONDS = 20, 0.005


def join(config: EngineConfig, meeting: str, index: int, check: Callable[[], None] = lambda: None) -> Group:
    device = rank_device(config, index)
    nccl = device.type == "cuda" and shares_a_gpu() != "gloo"
    if index and shares_a_gpu() == "nccl":  # which refuses two ranks on a GPU, unless it takes them for two machines
        os.environ["NCCL_HOSTID"] = f"plait-rank-{index}"
    return Group(meeting, index, config.tp_size, device if nccl else None, check)


class _Follower:
    def __init__(self, launch: Launch) -> None:
        self.index, self.silence = launch.index, 0.0
        try:
            orders = msgspec.msgpack.encode(launch)
        except (TypeError, OverflowError) as error:
            raise ConfigError(f"An option cannot be sent to other ranks ({error}); give plain Python values.") from None
        self.connection, theirs = Pipe()
        with theirs:
            self.process = start_module("plait.runner.rank", stdin=theirs.fileno())
        self.send(orders)

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # the watchdog will find why
            self.connection.send_bytes(data)

    def trouble(self, patience: float) -> Failed | None:
        """Called once in every poll. Silence is counted in those, so that a suspended engine does not look stuck."""
        self.silence += _POLL_SECONDS
        try:
            while self.connection.poll():
                self.silence = 0.0
                if said := self.connection.recv_bytes():
                    failure = msgspec.msgpack.decode(said, type=Failed)
                    return Failed(f"On rank {self.index}: {failure.message}", failure.refused)
        except (EOFError, OSError):
            if (status := self.process.poll()) is not None:
                return Failed(f"Rank {self.index} {describe_exit(status)}; restart the engine.")
        return _hung(f"Rank {self.index} has been silent", patience) if self.silence > patience else None


def _hung(what: str, seconds: float) -> Failed:
    return Failed(f"{what} for {seconds:g} seconds; restart the engine, and raise dist_timeout if it was only slow.")


class Team:
    """`lose` is told, from another thread, as soon as a rank is lost. What the engine then computes is worthless."""

    def __init__(self, blueprint: Blueprint, lose: Callable[[Failed], None]) -> None:
        self._blueprint, self._lose = blueprint, lose
        handle, self._meeting = mkstemp(prefix="plait-")
        os.close(handle)
        self._followers: list[_Follower] = []
        self._group: Group | None = None
        self._loaded, self._closed, self._lost = False, threading.Event(), threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="plait-ranks", daemon=True)
        self._aborting: threading.Thread | None = None

    def gather(self, wait: Callable[[], None], rehearsed: bool = True) -> Group:
        """Starts the others, and returns once they are there. `wait` may raise to give up.

        They end with the calling thread at the latest.
        """
        recipe = self._blueprint.recipe
        rank_device(recipe.config, 0)  # which may refuse
        for index in range(1, recipe.config.tp_size):
            self._followers.append(_Follower(Launch(recipe, index, self._meeting, rehearsed, torch.get_num_threads())))
        self._watchdog.start()

        def check() -> None:
            wait()
            if self._lost.is_set():
                raise RankLostError("A rank was lost before all had met")

        self._group = join(recipe.config, self._meeting, 0, check)
        Path(self._meeting).unlink()  # now, so that a kill leaves nothing
        return self._group

    def lead(self, runner: Runner) -> "Lead":
        assert self._group
        self._loaded = True
        return Lead(runner, self._group, self._send)

    def explains(self, error: Exception) -> bool:
        """Whether `lose` has been told of its cause. A collective may fail before the watchdog has seen why."""
        return self._lost.wait(_VERDICT_SECONDS if isinstance(error, RankLostError) else 0)

    def close(self) -> None:
        """After the runner has gone."""
        self._closed.set()
        if self._watchdog.ident:
            self._watchdog.join()
        gc.collect()  # NCCL keeps a group for as long as a graph refers to it
        self._disband()
        for follower in self._followers:
            follower.connection.close()
        if self._aborting:
            self._aborting.join(_ABORT_SECONDS)
        self._group = None
        Path(self._meeting).unlink(missing_ok=True)

    def _send(self, plan: StepPlan) -> None:
        data = msgspec.msgpack.encode(plan)
        for follower in self._followers:
            follower.send(data)

    def _watch(self) -> None:
        timeout, last, waited = self._blueprint.config.dist_timeout, None, 0.0
        while not self._closed.wait(_POLL_SECONDS):
            patience = timeout if self._loaded else max(timeout, _LOADING_SECONDS)
            failure = next(filter(None, (follower.trouble(patience) for follower in self._followers)), None)
            wait = _MEETING if self._group is None else self._group.wait if self._loaded else None
            last, waited = wait, waited + _POLL_SECONDS if wait is last else 0.0
            if not failure and wait and waited > timeout + wait.allowed + 1:  # a silent rank is named first
                what = "The ranks have tried to meet" if wait is _MEETING else "A rank has held up a step"
                failure = _hung(what, round(timeout + wait.allowed))
            if failure:
                self._lose(failure)
                self._lost.set()
                self._disband()
                return

    def _disband(self) -> None:
        """Which also ends the first rank's wait for them."""
        for follower in self._followers:
            follower.process.kill()
        if self._group and not self._aborting:
            self._aborting = self._group.abort()
        for follower in self._followers:
            follower.process.wait()


class Lead:
    """The first rank's runner, whose steps the others take too."""

    def __init__(self, runner: Runner, group: Group, send: Callable[[StepPlan], None]) -> None:
        self.runs_ahead, self._runner, self._group, self._send = runner.runs_ahead, runner, group, send
        self._tokens = 0, 0  # of the steps that may be under way

    def forward(self, plan: StepPlan) -> None:
        self._tokens = self._tokens[1], sum(plan.counts)
        with self._group.waiting(_STEP_SECONDS):
            self._send(plan)
        with self.watched():
            self._runner.forward(plan)

    def nodes(self) -> Nodes | None:
        with self.watched():
            return self._runner.nodes()

    def sample(self, masks: Masks | None) -> "_Watched":
        with self.watched():
            return _Watched(self, self._runner.sample(masks))

    def watched(self) -> AbstractContextManager[None]:
        """With NCCL, any call may be held up by the device. Without, only the collectives are, which say so."""
        allowed = _STEP_SECONDS + _TOKEN_SECONDS * sum(self._tokens)
        return self._group.waiting(allowed) if self._group.capturable else nullcontext()


@dataclass(frozen=True)
class _Watched:
    lead: Lead
    step: PendingStep

    def result(self) -> StepResult:
        with self.lead.watched():
            return self.step.result()
