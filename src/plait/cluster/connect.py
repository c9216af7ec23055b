"""The one place where plait starts Ray or joins it.

Left alone, Ray asks the clouds' metadata services where it runs, even with usage reports off, and listens on every
interface. It has no options for some of that, so a few of its internals are patched. Another release could probe from
a new place unnoticed, and so is refused.
"""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from tempfile import TemporaryDirectory, gettempdir
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from plait.protocol.errors import ConfigError, shown
from plait.runner.children import start_module

RAY_RELEASE = "2.61"  # as in pyproject.toml
NO_TPUS = {"TPU": 0}  # Ray takes any /dev/vfio device for one, and asks Google's metadata service about it
_REACH_SECONDS = 5  # Ray itself would try for minutes
_SOCKET_PATH_BYTES = 103 if sys.platform == "darwin" else 107


def require_ray() -> None:
    try:
        found = version("ray")
    except PackageNotFoundError:
        found = "none"
    if not found.startswith(f"{RAY_RELEASE}."):
        raise ConfigError(
            f"This needs Ray {RAY_RELEASE}, and {found} is installed; install plait with its extra, as plait[ray]."
        )


@contextmanager
def connect(address: str | None = None, **options: Any) -> Iterator[None]:
    """Joins the cluster at HOST:PORT or `auto`, or with None starts one that ends with this block or this thread.

    `options` go to `ray.init`. A process that is connected already stays as it is.
    """
    require_ray()
    if address not in (None, "auto"):
        _reach(address)
    with ExitStack() as stack:
        # Ray Data has usage reports of its own, which would also look for a Prometheus server on this machine.
        stack.enter_context(patch.dict(os.environ, RAY_DATA_USAGE_DISABLED="1"))
        import ray

        if ray.is_initialized():
            yield
            return
        # For good: a thread that called Ray after this block would start another, with all of Ray's defaults.
        patch("ray._private.auto_init_hook.enable_auto_connect", False).start()
        if address is None:
            options = {"resources": NO_TPUS, **options, "_temp_dir": stack.enter_context(private_ray())}
            # Engines that are killed leave their sockets' folders, so those go where the sweep finds them.
            stack.enter_context(patch.dict(os.environ, TMPDIR=options["_temp_dir"]))
        else:
            stack.enter_context(_no_address_probe())
        afterwards = stack.enter_context(ExitStack())
        stack.callback(ray.shutdown, wait_for_processes=True)
        handler = signal.getsignal(signal.SIGTERM)
        job = ray.job_config.JobConfig(_client_job=True)  # which keeps the working folder off the workers' import path
        try:
            ray.init(address or "local", job_config=job, **{"logging_level": logging.ERROR, **options})
        except ConnectionError as error:
            cause = " ".join(str(error).split()).rstrip(".")
            way_out = "; run this on one of the cluster's nodes, with its token" if address else ""
            raise ConfigError(f"Cannot connect to Ray: {cause}{way_out}.") from None
        finally:
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray has put its own there
        if address is None:
            [raylet] = ray._private.worker._global_node.all_processes["raylet"]
            swept = options["_temp_dir"], raylet.process.pid
            afterwards.enter_context(start_module("plait.cluster.sweep", swept, stdin=subprocess.PIPE))
        yield


@contextmanager
def private_ray() -> Iterator[str]:
    """Nodes that start within this block keep to loopback and to a token of their own. Gives a folder for them."""
    from ray._private.authentication_test_utils import reset_auth_token_state

    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes a node's address 127.0.0.1
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one to the home folder
        "RAY_DEDUP_LOGS": "0",  # or one engine's line would stand for the others'
        "RAY_worker_niceness": "0",  # or engines would get only what the machine's other processes leave
        "RAY_SERVE_ENABLE_HA_PROXY": "0",  # both open ports on every interface
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    }
    with ExitStack() as stack:
        stack.callback(reset_auth_token_state)
        stack.enter_context(patch.dict(os.environ, variables))
        stack.enter_context(patch("ray._private.ray_logging.RAY_DEDUP_LOGS", False))  # read as Ray was imported
        reset_auth_token_state()
        stack.enter_context(_no_address_probe())
        # `include_dashboard=False` still starts the dashboard's process, which is the one that probes and reports.
        stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        usual = gettempdir()  # which Python remembers, whatever TMPDIR later becomes
        parent = os.environ.get("RAY_TMPDIR") or usual
        folder = stack.enter_context(TemporaryDirectory(prefix="plait-", dir=parent, ignore_cleanup_errors=True))
        longest = f"{folder}/session_0000-00-00_00-00-00_000000_{os.getpid()}/sockets/plasma_store"
        if (over := len(os.fsencode(longest)) - _SOCKET_PATH_BYTES) > 0:
            raise ConfigError(
                f"The path of the temporary folder {parent} is {over} bytes too long for Ray's sockets; "
                "set RAY_TMPDIR to a shorter one, such as /tmp."
            )
        yield folder


def keep_replica_on_loopback() -> None:
    """For a Serve replica's constructor, after which Serve opens a gRPC port on every interface of any node."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def _no_address_probe() -> Any:
    """Or Ray would replace 127.0.0.1 by the address from which a socket reaches a public name server."""
    return patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


def _reach(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if parts.path or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _REACH_SECONDS).close()
    except ValueError:
        raise ConfigError(f"{shown(address)} is not a Ray address; give its head's HOST:PORT, or auto.") from None
    except OSError as error:
        raise ConfigError(
            f"No Ray cluster answers at {shown(address)} ({error.strerror or error}); check its head's HOST:PORT."
        ) from None
