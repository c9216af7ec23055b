"""The records of a JSON Lines, CSV or Parquet file, one at a time."""

import csv
import io
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from plait.protocol.errors import ConfigError, RequestError, cause_of, shown
from plait.text.encoding import encoding_of

MAX_LINE = 32 << 20  # characters, as many as the server takes bytes
_TOO_LONG = f"is over the limit of {MAX_LINE:,} characters"
_SEPARATORS = ",;\t|"
_PARQUET_ROWS, _PARQUET_BUFFER = 256, 1 << 20

Record = str | dict[str, Any] | RequestError  # a line not yet parsed, a table's row, or why one cannot be read


def records(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    """A table must have the first of `columns`, and gives only those."""
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ConfigError(f"{path} {cause}; give a JSON Lines, CSV or Parquet file.")
    read = {".csv": _csv, ".tsv": _csv, ".parquet": _parquet, ".pq": _parquet}.get(path.suffix.lower())
    try:
        yield from read(path, columns) if read else _json_lines(path)
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it again as UTF-8.") from None


def parsed(record: Record) -> Any:
    if isinstance(record, RequestError):
        raise record
    if isinstance(record, dict):
        return record
    try:
        record.encode()
        return json.loads(record)
    except UnicodeError:
        raise RequestError("The line is not UTF-8 text; save the file again as UTF-8.") from None
    except ValueError as error:
        raise RequestError(f"The line is not valid JSON ({error}); write each row whole, on one line.") from None


def _text(path: Path, **options: Any) -> io.TextIOWrapper:
    data = path.open("rb")
    return io.TextIOWrapper(data, encoding_of(data.peek(2)), **options)


def _json_lines(path: Path) -> Iterator[Record]:
    with _text(path, errors="surrogateescape") as text:  # so that stray bytes spoil only their own line
        while line := text.readline(MAX_LINE + 1):
            if len(line.removesuffix("\n")) > MAX_LINE:
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_LINE)
                yield RequestError(f"The line {_TOO_LONG}; shorten it.")
            elif line := line.lstrip("\ufeff").strip():  # files that were joined have a mark each
                yield line


def _csv(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    with closing(_whole_lines(path)) as lines:
        blank, first = next(((number, line) for number, line in enumerate(lines) if line.strip()), (0, ""))
        # The separator is the one that sets the wanted name apart. Sniffing would be misled by the prompts' commas.
        headers = {sign: next(csv.reader([first], delimiter=sign, skipinitialspace=True)) for sign in _SEPARATORS}
        sign = max(headers, key=lambda sign: (_key(columns[0]) in map(_key, headers[sign]), len(headers[sign])))
        places, width = _places(path, headers[sign], columns), len(headers[sign])
        reader = csv.reader(chain([first], lines), delimiter=sign, skipinitialspace=f"{sign} " in first, strict=True)
        start = 0
        try:
            for cells in reader:
                if start and (len(cells) < width or any(cells[width:])) and any(map(str.strip, cells)):
                    yield RequestError(
                        f"Line {blank + start + 1} has {len(cells)} fields, but the header has {width}; "
                        f"put a field that holds {sign!r} or a line break in double quotes."
                    )
                elif start and any(map(str.strip, cells)):
                    yield {name: cells[place] or None for name, place in places.items()}
                start = reader.line_num
        except csv.Error as error:  # past a stray quote, nobody can tell where the next row begins
            raise ConfigError(
                f"{path} is not valid CSV from line {blank + start + 1} ({error}); check that row's double quotes."
            ) from None


def _whole_lines(path: Path) -> Generator[str, None, None]:
    with _text(path, newline="") as text:
        while line := text.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise ConfigError(f"A line of {path} {_TOO_LONG}; shorten it.")
            yield line


def _parquet(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    if find_spec("pyarrow") is None:
        raise ConfigError("Parquet needs pyarrow; install plait with its extra, as plait[parquet].")
    from pyarrow import ArrowException, parquet

    try:
        # By default a whole row group is read at once, and that may be the whole file.
        with parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER, pre_buffer=False) as file:
            header = file.schema_arrow.names
            names = {name: header[place] for name, place in _places(path, header, columns).items()}
            for batch in file.iter_batches(_PARQUET_ROWS, columns=[*{*names.values()}], use_threads=False):
                yield from ({name: row[own] for name, own in names.items()} for row in batch.to_pylist())
    except (ArrowException, OSError) as error:
        raise ConfigError(f"{path} cannot be read as Parquet ({cause_of(error)}); write it again.") from None


def _places(path: Path, header: list[str], columns: Sequence[str]) -> dict[str, int]:
    keys = list(map(_key, header))
    if _key(columns[0]) not in keys:
        raise ConfigError(
            f"{path} has no column {shown(columns[0])}: its header is {shown(header)}; "
            "name one with --prompt-column, and keep the header on the first line."
        )
    if twice := [name for name in columns if keys.count(_key(name)) > 1]:
        raise ConfigError(f"{path} has two columns named {shown(twice[0])}; rename one.")
    return {name: keys.index(_key(name)) for name in columns if _key(name) in keys}


def _key(name: str) -> str:
    return name.strip().casefold()
