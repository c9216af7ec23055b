"""Gets a tokenizer as transformers loads it. That takes seconds to import, so a short-lived process does it."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.config.fields import read_fields
from plait.config.source import ModelSource
from plait.protocol.errors import ConfigError, cause_of
from plait.text import resolve
from plait.text.encoding import read_text, trimmed_template

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_TIKTOKEN = "tiktoken.model"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_FILES = (*_VOCABULARIES, *_SETTINGS, "merges.txt", "config.json")
_WAY_OUT = "restore its tokenizer files, or use skip_tokenizer_init and give token ids"


@dataclass
class Published:
    backend: Any
    add_bos_token: bool  # as its file says, which transformers may overrule
    bos_token_id: int | None
    eos_token_id: int | None
    special_tokens_map: dict[str, str]
    model_input_names: list[str]
    chat_template: str | dict[str, str] | None


def has_tokenizer(source: ModelSource) -> bool:
    source.fetch(_FILES)
    return any((source.folder / name).is_file() for name in _VOCABULARIES)


@contextmanager
def loading(source: ModelSource) -> Iterator[Callable[[], Published]]:
    """Begins, and gives what waits for the result. Leaving ends the process."""
    paths, fields = _paths(source), read_fields(source.folder / "config.json")
    model_type, kind = fields.read(str, "model_type", default=""), fields.read(str, "tokenizer_class", default=None)

    def result() -> Published:
        from tokenizers import Tokenizer

        try:
            written = Path(folder, "settings.json")
            if helper is None or helper.wait() or not written.exists():  # all end with 0 where SIGCHLD is ignored
                resolve.resolve(folder)
            settings = json.loads(written.read_bytes())
            backend = Tokenizer.from_file(os.path.join(folder, "backend.json"))
            backend.encode("a")  # an empty vocabulary shows only now
        except Exception as error:  # tokenizers raises plain exceptions
            for path in paths:
                if path.suffix == ".json":
                    read_fields(path)  # names the file, if that is where the fault is
            cause = cause_of(error).replace(str(clean), source.name)
            raise ConfigError(f"The tokenizer of {source.name} cannot be loaded ({cause}); {_WAY_OUT}.") from None
        backend.encode_special_tokens = settings.pop("split_special_tokens")
        return Published(backend, read_fields(source.folder / _SETTINGS[0]).flag("add_bos_token"), **settings)

    with ExitStack() as stack:
        try:
            folder = stack.enter_context(TemporaryDirectory(prefix="plait-"))
            Path(folder, "question.json").write_text(json.dumps([model_type, source.name, kind]))
            _copy_cleaned(paths, clean := Path(folder, "files"))
        except OSError as error:
            raise ConfigError(
                f"The tokenizer cannot be copied to the temporary folder ({cause_of(error)}); "
                "free some space there, or set TMPDIR to another folder."
            ) from None
        helper = None
        if "transformers" not in sys.modules and sys.executable:
            with suppress(OSError):
                helper = _start(folder)
                stack.callback(helper.wait)  # which `with` skips after a Ctrl-C in `wait`
                stack.callback(helper.kill)
        yield result


def _start(folder: str) -> subprocess.Popen[bytes]:
    """It gets this process's import path. In its own session, Ctrl-C reaches only the parent."""
    command = [sys.executable, "-P", resolve.__file__, folder, *map(str, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)


def _paths(source: ModelSource) -> list[Path]:
    if has_tokenizer(source):
        return [path for name in _FILES if (path := source.folder / name).is_file()]
    source.fetch([_TIKTOKEN])
    if (source.folder / _TIKTOKEN).exists():
        raise ConfigError(
            f"{source.name} has only a {_TIKTOKEN}, which needs code from its folder; "
            "convert it to a tokenizer.json, or use skip_tokenizer_init and give token ids."
        )
    raise ConfigError(f"{source.name} has no tokenizer; {_WAY_OUT}.")


def _copy_cleaned(paths: list[Path], folder: Path) -> None:
    folder.mkdir()
    for path in paths:
        if path.suffix == ".model":
            (folder / path.name).symlink_to(path.absolute())
        else:
            (folder / path.name).write_bytes(_cleaned(path).encode())


def _cleaned(path: Path) -> str:
    """Without what editors add: transformers refuses a BOM in JSON, and puts a template's into every prompt."""
    text = read_text(path)
    if path.suffix == ".txt":  # where a blank line would be a token, or a broken merge
        return text.rstrip(" \t\n")
    return trimmed_template(text) if path.suffix == ".jinja" else text
