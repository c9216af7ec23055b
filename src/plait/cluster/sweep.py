"""Waits for its parent to end, then clears away a private Ray: python -m plait.cluster.sweep FOLDER RAYLET_PID

The system ends Ray's main processes with their parent, but the raylet's agents would try for a minute to report that.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str, raylet: str) -> None:
    agents = []
    with suppress(psutil.NoSuchProcess):
        agents = psutil.Process(int(raylet)).children()
    sys.stdin.read()
    for agent in agents:
        with suppress(psutil.NoSuchProcess):  # which psutil also raises if the id has gone to another process
            agent.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
