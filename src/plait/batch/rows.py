"""What each record of the input asks for, and the id by which its line of the output is known again."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from plait.batch.files import Record, parsed, records
from plait.protocol.errors import ConfigError, RequestError, shown

_ID_COLUMNS = ("custom_id", "id")


class Row(NamedTuple):
    id: str
    custom_id: str
    url: str = ""  # a plain prompt has none, since its route depends on the model
    body: str = ""  # the JSON of the request's body, or of the plain prompt
    problem: str = ""  # why it has neither

    @property
    def plain(self) -> bool:
        return not (self.url or self.problem)


@dataclass(frozen=True)
class Source:
    path: Path
    model: str
    style: Mapping[str, Any]  # for plain prompts: those of `system`, `raw` and the sampling fields that were given
    prompt_column: str = "prompt"
    id_column: str | None = None

    def __iter__(self) -> Iterator[Row]:
        return (self._row(number, record) for number, record in enumerate(records(self.path, self._columns), 1))

    def check(self) -> int:
        """Reads the file through, so that a mistake shows before the model loads. Gives the number of rows."""
        if (first := next(iter(self), None)) is None:
            raise ConfigError(f"{self.path} has no rows; give a file with at least one.")
        if all(row.problem for row in self):
            raise ConfigError(f"No row of {self.path} can be used. Row 1: {first.problem}")
        if self.style and not any(row.plain for row in self):
            raise ConfigError(
                f"--system, --raw and the sampling flags are for plain prompts, and {self.path} holds requests; "
                "set their fields in each body, or give --preferred-sampling-params."
            )
        return sum(1 for _ in records(self.path, self._columns, lambda warning: print(warning, file=sys.stderr)))

    @property
    def _id_columns(self) -> tuple[str, ...]:
        return (self.id_column,) if self.id_column else _ID_COLUMNS

    @property
    def _columns(self) -> tuple[str, ...]:
        return self.prompt_column, *self._id_columns

    def _row(self, number: int, record: Record) -> Row:
        custom_id, url, body, problem = str(number), "", "", ""
        try:
            fields = parsed(record)
            fields = {self.prompt_column: fields} if isinstance(fields, str) else fields
            if not isinstance(fields, dict):
                raise RequestError("The line is neither a JSON object nor a string; write one row on each line.")
            if ids := [fields[name] for name in self._id_columns if fields.get(name) is not None]:
                custom_id = str(_readable(ids[0]))
            elif self.id_column:
                raise RequestError(f"The row has no {shown(self.id_column)}; add it, or change --id-column.")
            url, body = self._request(fields)
        except RequestError as error:
            problem = str(error)
        # Outputs of earlier releases resume only while this stays as docs/batch.md has it.
        asked = [self.model, custom_id, url, body, self.style if body and not url else None]
        digest = sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()
        return Row(f"batch_req_{number}_{digest[:16]}", custom_id, url, body, problem)

    def _request(self, fields: dict[str, Any]) -> tuple[str, str]:
        prompt, url, body = _readable(fields.get(self.prompt_column)), fields.get("url"), fields.get("body")
        if prompt is None and (url is not None or isinstance(body, dict)):
            if (method := fields.get("method")) not in (None, "POST", "post"):
                raise RequestError(f"method cannot be {shown(method)}; use POST.")
            if not (url and isinstance(url, str) and isinstance(body, dict)):
                raise RequestError("A request needs a url, such as /v1/chat/completions, and an object as its body.")
            return url, json.dumps(body)
        if prompt is None:
            raise RequestError(
                f"The row has no {shown(self.prompt_column)}, nor a url and a body; add it, or give --prompt-column."
            )
        if not isinstance(prompt, str | list):
            raise RequestError(f"A prompt must be text or a list of messages, not {shown(prompt)}.")
        try:
            return "", json.dumps(prompt)
        except TypeError as error:  # Parquet has more types
            raise RequestError(f"The messages cannot be used ({error}); store them as text.") from None


def _readable(cell: Any) -> Any:
    if isinstance(cell, RequestError):
        raise cell
    return cell
