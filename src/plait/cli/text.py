"""plait generate and plait chat"""

import sys
from collections.abc import Generator
from contextlib import closing
from typing import Annotated, Any

import typer

import plait
from plait.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, with_flags
from plait.protocol.errors import RequestError
from plait.protocol.params import SamplingParams

System = Annotated[str | None, typer.Option(help="A system message.")]


@with_flags(engine=ENGINE_FLAGS, sampling=SAMPLING_FLAGS)
def generate(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", "--no-chat-template", help="Do not apply the chat template.")] = False,
) -> None:
    """Answer one prompt."""
    SamplingParams.parse(sampling)
    if raw and system is not None:
        raise RequestError("A system message needs the chat template; leave out --system or --raw.")
    if prompt == "-":
        prompt = _read_input()
    with plait.Engine(**engine, incremental_streaming_output=True) as model:
        if raw:
            _print_reply(model.generate(prompt, sampling, stream=True), [])
        else:
            _print_reply(model.chat([*_opening(system), _said("user", prompt)], sampling, stream=True), [])


@with_flags(engine=ENGINE_FLAGS, sampling=SAMPLING_FLAGS)
def chat(engine: dict[str, Any], sampling: dict[str, Any], system: System = None) -> None:
    """Talk with a model. Ctrl-C cuts a reply short, /reset starts again, and /exit or Ctrl-D leaves."""
    SamplingParams.parse(sampling)
    with plait.Engine(**engine, incremental_streaming_output=True) as model:
        messages = _opening(system)
        while (line := _next_line()) not in (None, "/exit", "/quit"):
            if line == "/reset":
                messages = _opening(system)
            elif line:
                asked, pieces = [*messages, _said("user", line)], list[str]()
                try:
                    _print_reply(model.chat(asked, sampling, stream=True), pieces)
                except RequestError as error:
                    print(f"error: {error}", file=sys.stderr)
                    continue
                except KeyboardInterrupt:
                    print()
                messages = [*asked, _said("assistant", "".join(pieces))]


def _print_reply(results: Generator[dict[str, Any], None, None], pieces: list[str]) -> None:
    with closing(results):
        for result in results:
            pieces.append(result["text"])
            print(result["text"], end="", flush=True)
    print()


def _read_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError("Standard input is not UTF-8 text; convert it first.") from None
    return text.replace("\r\n", "\n")


def _next_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [_said("system", system)]


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
