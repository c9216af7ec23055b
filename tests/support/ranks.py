"""Engines of several ranks: on a GPU processes that share it, and on a CPU threads, which start sooner."""

import gc
import os
import socket
import threading
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import msgspec
import pytest
import torch

from plait.runner import load, rank
from plait.runner.team import Team
from tests.support.cores import OpenEngine, opened
from tests.support.kernels import GPU


class RankThread:
    """In place of a process."""

    def __init__(self, name, stdin, collects=False, **options):
        self._first, self._collects = Connection(os.dup(stdin)), collects
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        launch = msgspec.msgpack.decode(self._first.recv_bytes(), type=rank.Launch)
        if failure := rank.follow(self._first, msgspec.structs.replace(launch, threads=torch.get_num_threads())):
            self._first.send_bytes(msgspec.msgpack.encode(failure))
        if self._collects:
            gc.collect()  # which closes its group, as the end of a process would

    def poll(self):
        return None

    def kill(self):
        with socket.socket(fileno=os.dup(self._first.fileno())) as own, suppress(OSError):
            own.shutdown(socket.SHUT_RDWR)

    def wait(self):
        self._thread.join(10)


@contextmanager
def split_engine(folder, ranks, ops=None, library="gloo", ahead=True, **options):
    """An `OpenEngine`. Its `runners` are those of the other ranks, where they are threads."""
    teams, losses, runners, load_runner = [], [], [], load.load_runner

    def start(blueprint):
        teams.append(Team(blueprint, losses.append))
        return teams[0]

    def load_open(blueprint, *again, **keywords):
        if again:
            return load_runner(blueprint, *again, **keywords)
        runners.append(runner := opened(load_runner(blueprint, ops, **keywords), ahead))
        return runner

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIT_RANKS_SHARE_GPU", library)
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        if not GPU:
            patch.setattr("plait.runner.team.start_module", RankThread)
            patch.setattr(load, "load_runner", load_open)
        try:
            engine = OpenEngine(folder, ops, team=start, ahead=ahead, tp_size=ranks, dist_timeout=300, **options)
            engine.runners, engine.team = runners, teams[0]
            yield engine
            assert not losses
        finally:
            for team in teams:
                team.close()
