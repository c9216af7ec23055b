"""plait generate and plait chat"""

import sys
from collections.abc import Generator
from contextlib import closing
from typing import Annotated, Any

import typer

import plait
from plait.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, require_model, with_flags
from plait.cli.terminal import input_lines, print_error, print_text
from plait.protocol.errors import RequestError
from plait.protocol.params import SamplingParams

System = Annotated[str | None, typer.Option(help="A system message.")]
Raw = Annotated[bool, typer.Option("--raw", "--no-chat-template", help="Do not apply the chat template.")]


def check_prompting(sampling: dict[str, Any], system: str | None, raw: bool) -> None:
    """Before the model loads."""
    SamplingParams.parse(sampling)
    if raw and system is not None:
        raise RequestError("A system message needs the chat template; leave out --system or --raw.")


@with_flags(engine=ENGINE_FLAGS, sampling=SAMPLING_FLAGS)
def generate(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    system: System = None,
    raw: Raw = False,
) -> None:
    """Answer one prompt."""
    check_prompting(sampling, system, raw)
    if prompt == "-":
        prompt = "".join(input_lines())
    with plait.Engine(**require_model(engine), incremental_streaming_output=True) as model:
        if raw:
            _print_reply(model.generate(prompt, sampling, stream=True), [])
        else:
            _print_reply(model.chat([*_opening(system), _said("user", prompt)], sampling, stream=True), [])


@with_flags(engine=ENGINE_FLAGS, sampling=SAMPLING_FLAGS)
def chat(engine: dict[str, Any], sampling: dict[str, Any], system: System = None) -> None:
    """Talk with a model. Ctrl-C cuts a reply short, /reset starts again, and /exit or Ctrl-D leaves."""
    SamplingParams.parse(sampling)
    with plait.Engine(**require_model(engine), incremental_streaming_output=True) as model:
        messages = _opening(system)
        for line in map(str.strip, input_lines("> ")):
            if line == "/exit":
                break
            if line == "/reset":
                messages = _opening(system)
            elif line:
                asked, pieces = [*messages, _said("user", line)], list[str]()
                try:
                    _print_reply(model.chat(asked, sampling, stream=True), pieces)
                except RequestError as error:
                    if not sys.stdin.isatty():  # a script's later turns would build on one that never happened
                        raise
                    print_error(str(error))
                    continue
                except KeyboardInterrupt:
                    if not sys.stdin.isatty():
                        raise
                    print()
                messages = [*asked, _said("assistant", "".join(pieces))]


def _print_reply(results: Generator[dict[str, Any], None, None], pieces: list[str]) -> None:
    with closing(results):
        for result in results:
            pieces.append(result["text"])
            print_text(result["text"])
    print_text("\n")


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [_said("system", system)]


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
