"""The records of a JSON Lines, CSV or Parquet file, one at a time."""

import csv
import io
import json
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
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
_QUOTE_IT = "if a quote is part of the text, double it and put its field in double quotes"
_PARQUET_ROWS, _PARQUET_BUFFER = 256, 1 << 20

Record = str | dict[str, Any] | RequestError  # a line not yet parsed, a table's row, or why one cannot be read
Warn = Callable[[str], object]


def records(path: Path, columns: Sequence[str], warn: Warn = lambda _: None) -> Iterator[Record]:
    """A table must have the first of `columns`, and gives only those."""
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ConfigError(f"{path} {cause}; give a JSON Lines, CSV or Parquet file.")
    try:
        if path.suffix.lower() in (".csv", ".tsv"):
            yield from _csv(path, columns, warn)
        else:
            yield from _parquet(path, columns) if path.suffix.lower() in (".parquet", ".pq") else _json_lines(path)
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


def _csv(path: Path, columns: Sequence[str], warn: Warn) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    tsv = path.suffix.lower() == ".tsv"
    signs = "\t" * tsv + _SEPARATORS  # among equals, the first is taken
    with closing(_whole_lines(path)) as lines:
        blank, first = next(((number, line) for number, line in enumerate(lines) if line.strip()), (0, ""))
        # The separator is the one that sets the wanted name apart. Sniffing would be misled by the prompts' commas.
        headers = {sign: next(csv.reader([first], delimiter=sign, skipinitialspace=True)) for sign in signs}
        sign = max(headers, key=lambda sign: (_key(columns[0]) in map(_key, headers[sign]), len(headers[sign])))
        places, width = _places(path, headers[sign], columns), len(headers[sign])
        if tsv and sign == "\t":
            rows = _tsv_rows(path, lines, blank + 2, width, warn)
        else:
            rows = _csv_rows(path, chain([first], lines), blank + 1, sign, f"{sign} " in first)
            next(rows, None)
        for number, cells in rows:
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < width or any(cells[width:]):
                yield RequestError(
                    f"Line {number} has {len(cells)} fields, but the header has {width}; "
                    f"put a field that holds {sign!r} or a line break in double quotes."
                )
            else:
                yield {name: cells[place] or None for name, place in places.items()}


def _csv_rows(path: Path, lines: Iterator[str], first: int, sign: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line."""
    reader, number = csv.reader(lines, delimiter=sign, skipinitialspace=spaced, strict=True), first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:  # past a stray quote, nobody can tell where the next row begins
        cause = str(error).replace("\t", r"\t")
        raise ConfigError(
            f"{path} is not valid CSV from line {number} ({cause}); check that row's double quotes."
        ) from None


def _tsv_rows(path: Path, lines: Iterator[str], number: int, width: int, warn: Warn) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets quote fields as in CSV, and other programs quote none. docs/batch.md has the rule."""
    again, taken, warned = deque[str](), list[str](), False

    def take() -> str:
        taken.append(again.popleft() if again else next(lines, ""))
        return taken[-1]

    while line := take():
        try:
            cells = next(csv.reader(chain([line], iter(take, "")), delimiter="\t", strict=True))
        except csv.Error:  # so its quotes are text
            cells = line.rstrip("\r\n").split("\t")
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        # Two stray quotes that join rows have tabs between them, unless there is only one column.
        if len(taken) > 1 and (width == 1 or any("\t" in cell for cell in cells)):
            joined = f"Double quotes join lines {number} to {number + len(taken) - 1} of {path} into one row"
            if width > 1 and sum(own.lstrip("\t").count("\t") == width - 1 for own in taken) > 1:
                raise ConfigError(f"{joined}, but they look like several. If they are one, use .csv; {_QUOTE_IT}.")
            if not warned:
                warn(f"{joined}, and may join later lines too. That is right for a spreadsheet's file; {_QUOTE_IT}.")
                warned = True
        yield number, cells
        number += len(taken)
        taken.clear()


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
                cells = [[_cell(own, scalar) for scalar in batch[own]] for own in names.values()]
                yield from (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))
    except (ArrowException, OSError) as error:
        raise ConfigError(f"{path} cannot be read as Parquet ({cause_of(error)}); write it again.") from None


def _cell(column: str, scalar: Any) -> Any:
    """Its value, or why it has none."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else cause_of(error)
        return RequestError(f"The row's {shown(column)} cannot be read ({cause}); correct that cell.")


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
