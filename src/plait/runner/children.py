"""Starts a module of plait's as a process, without `multiprocessing`, which would need a `__main__` guard."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def start_module(
    name: str, arguments: Sequence[object] = (), variables: Mapping[str, str] = {}, **options: Any
) -> subprocess.Popen[bytes]:
    """-P keeps the working folder off its import path. In a session of its own, it does not get Ctrl-C."""
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]  # which a script may have added
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}
    command = [sys.executable, "-P", "-m", name, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def describe_exit(status: int) -> str:
    return "was killed, perhaps for lack of memory" if status == -signal.SIGKILL else f"ended with status {status}"
