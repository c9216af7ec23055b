"""The entry point. An error meant for the user is one line, with no traceback."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

from plait import __version__
from plait.cli.batch import batch
from plait.cli.bench import bench
from plait.cli.inspect import inspect
from plait.cli.launch import UsageError
from plait.cli.serve import serve
from plait.cli.terminal import print_error
from plait.cli.text import chat, generate
from plait.protocol.errors import PlaitError

_UsageError: Any = typer.BadParameter.__base__  # which typer does not export

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
# `serve` reads its own words, since the two engines' launch lines follow argparse's rules.
app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve)
for command in (generate, chat, batch, inspect, bench):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"plait {__version__}")
        raise typer.Exit


@app.callback()
def _plait(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """plait serves language models."""


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        return app(list(arguments) or ["--help"], prog_name="plait", standalone_mode=False) or 0
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "plait"
        print_error(f"{error.format_message().rstrip('.')}; see `{command} --help`.")
        return 2
    except UsageError as error:
        print_error(f"{error}; see `plait serve --help`.")
        return 2
    except (PlaitError, OSError) as error:  # the latter, such as a full disk
        print_error(str(error))
        return 1


def main() -> None:
    status = 1
    atexit.register(lambda: _leave_ray(status))  # first, so that it runs after all that a command registers
    sys.exit(status := run(sys.argv[1:]))


def _leave_ray(status: int) -> None:
    """Ray's native threads may still call into Python after its shutdown, which crashes a torn-down interpreter."""
    if "ray" in sys.modules:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)
