"""A real Ray cluster of two nodes on loopback, with the settings of one that plait starts."""

import ipaddress
import os
from contextlib import contextmanager, suppress
from unittest.mock import patch

import psutil

from plait.cluster.connect import NO_TPUS, private_ray


@contextmanager
def two_nodes(cpus=1):
    """Gives the address for `connect`. Meanwhile the environment holds the token, so child processes can join too.

    Each node has this many CPUs in Ray's books, whatever the machine has.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    nodes = []
    # A dead node refuses its checks, and so is noticed in a second. A slow one has as long as ever to answer each.
    with private_ray() as folder, patch.dict(os.environ, RAY_health_check_period_ms="200"):
        try:
            for head in (True, False):
                params = RayParams(
                    gcs_address=None if head else nodes[0].gcs_address,
                    temp_dir=folder,
                    num_cpus=cpus,
                    num_gpus=0,
                    resources=dict(NO_TPUS),
                    object_store_memory=150 << 20,
                    dashboard_agent_listen_port=0,
                    no_monitor=True,  # the autoscaler of nodes
                    include_log_monitor=head,
                )
                # With `spawn_reaper`, the system ends the node if this process is killed.
                nodes.append(Node(params, head=head, shutdown_at_exit=False, spawn_reaper=True))
            yield nodes[0].gcs_address
        finally:
            _end([info.process.pid for node in nodes for infos in node.all_processes.values() for info in infos])


def kill_second_node():
    """With all its processes, as a power cut would. This process must be connected."""
    import ray

    [node] = [node for node in ray.nodes() if "node:__internal_head__" not in node["Resources"]]
    flag = f"--raylet_socket_name={node['RayletSocketName']}"
    [raylet] = [
        process for process in psutil.Process().children() if process.name() == "raylet" and flag in process.cmdline()
    ]
    _end([raylet.pid])


def _end(pids):
    processes = [process for pid in pids for process in family(pid)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs([process for process in processes if process.pid in pids], 30)


def family(pid=None):
    """A process, by default this one, and all that descend from it."""
    try:
        return [process := psutil.Process(pid), *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def sockets(processes):
    """Each address at which they listen or to which they are connected, with the process's title."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())[:200]
            for link in process.net_connections():
                if link.raddr or link.status == psutil.CONN_LISTEN:
                    found.add(((link.raddr or link.laddr).ip, title))
    return found


def beyond_loopback(found):
    return {(ip, title) for ip, title in found if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback}
