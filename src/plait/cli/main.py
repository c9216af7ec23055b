"""The entry point. An error meant for the user is one line, with no traceback."""

import sys

import typer

from plait.cli.bench import bench
from plait.cli.serve import serve
from plait.cli.text import chat, generate
from plait.protocol.errors import PlaitError

app = typer.Typer(
    help="plait serves language models.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in (serve, generate, chat, bench):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="plait")
    except PlaitError as error:
        sys.exit(f"error: {error}")
