"""The records of a JSON Lines, CSV or Parquet file, one at a time."""

import csv
import io
import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from plait.protocol.errors import ConfigError, RequestError, cause_of, shown
from plait.server.http import MAX_BODY_BYTES, check_extent
from plait.text.encoding import encoding_of

MAX_LINE = MAX_BODY_BYTES  # in characters
_TOO_LONG = f"is over the limit of {MAX_LINE:,} characters"
_SEPARATORS = ",;\t|"
_QUOTE_IT = "if a quote is part of the text, double it and put its field in double quotes"
_ONE_A_LINE = "write each row whole, on one line, and put plain text in double quotes"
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
        check_extent(record.encode())
    except UnicodeError:
        raise RequestError("The line is not UTF-8 text; save the file again as UTF-8.") from None
    try:
        return json.loads(record)
    except ValueError as error:
        raise RequestError(f"The line is not valid JSON ({error}); {_ONE_A_LINE}.") from None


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
    with closing(_whole_lines(path)) as lines:
        table = _Table(path, lines, columns[0])
        rows = (row for row in table.rows() if any(map(str.strip, row.cells)))
        header = next(rows, _Row(0, [], [])).cells
        places, width, warned = _places(path, header, columns), len(header), False
        for row in rows:
            if len(row.lines) > 1 and (doubt := table.doubt(row, width)) and not warned:
                warn(doubt)
                warned = True
            # With one column, a comma at a line's end is more likely the prompt's own.
            padded = 1 < width < len(row.cells) and not any(row.cells[width:])
            if len(row.cells) != width and not padded:
                yield RequestError(
                    f"Line {row.number} has {len(row.cells)} fields, but the header has {width}; "
                    f"put a field that holds {table.sign!r} or a line break in double quotes."
                )
            else:
                yield {name: row.cells[place] or None for name, place in places.items()}


class _Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]
    lines: list[str]


class _Table:
    """Cuts the lines of a CSV or TSV file into rows. docs/batch.md has the rules."""

    def __init__(self, path: Path, lines: Iterator[str], column: str) -> None:
        tsv = path.suffix.lower() == ".tsv"
        number, first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
        if named := re.fullmatch(rf"sep=([{_SEPARATORS}])\W*", first, re.IGNORECASE):  # Excel's convention
            self.sign, number, first = named[1], number + 1, next(lines, "")
        else:
            self.sign = _separator(first, column, "\t" * tsv + _SEPARATORS)
        self._path, self._number, self._lines = path, number, chain([first], lines)
        self._may_be_unquoted = tsv and self.sign == "\t"  # spreadsheets quote as in CSV, and other programs do not
        names = next(csv.reader([first], delimiter=self.sign))
        self._spaced = not self._may_be_unquoted and any(name.startswith(" ") for name in names[1:])

    def rows(self) -> Iterator[_Row]:
        number, taken = self._number, list[str]()
        while taken or (taken := list(islice(self._lines, 1))):
            try:
                row = next(csv.reader(self._on(taken), delimiter=self.sign, skipinitialspace=self._spaced, strict=True))
                found = [_Row(number, row, taken)]
            except csv.Error as error:
                if not self._may_be_unquoted:  # past a stray quote, nobody can tell where the next row begins
                    cause = str(error).replace("\t", r"\t")
                    raise ConfigError(
                        f"{self._path} is not valid CSV from line {number} ({cause}); check that row's double quotes."
                    ) from None
                plain = taken[:-1] or taken  # a later line that ended the attempt may begin a quoted row of its own
                found = [_Row(number + n, line.rstrip("\r\n").split("\t"), [line]) for n, line in enumerate(plain)]
            yield from found
            used = sum(len(row.lines) for row in found)
            number, taken = number + used, taken[used:]

    def _on(self, taken: list[str]) -> Iterator[str]:
        """The line that was taken, and then as many more as its row asks for, which are added to it."""
        yield taken[0]
        size = len(taken[0])
        for line in self._lines:
            taken.append(line)
            if (size := size + len(line)) > MAX_LINE:
                raise csv.Error(f"its row {_TOO_LONG}")
            yield line

    def doubt(self, row: _Row, width: int) -> str | None:
        """Two stray quotes look like one field of several lines. But those lines then each have a row's separators."""

        def look_like_rows(lines: Iterable[str]) -> bool:
            return sum(line.count(self.sign) == width - 1 for line in lines) > 1

        joined = f"Double quotes join lines {row.number} to {row.number + len(row.lines) - 1} of {self._path} into one"
        if self._may_be_unquoted and width > 1 and look_like_rows(line.lstrip("\t") for line in row.lines):
            raise ConfigError(f"{joined} row, but they look like several. If they are one, use .csv; {_QUOTE_IT}.")
        if look_like_rows(row.lines) or (self._may_be_unquoted and any("\t" in cell for cell in row.cells)):
            return f"{joined} row, and may join later lines too. That is right for a spreadsheet's file; {_QUOTE_IT}."
        return None


def _separator(header: str, column: str, signs: str) -> str:
    """The first that sets the wanted name apart. Sniffing would be misled by the prompts' commas."""

    def fit(sign: str) -> tuple[bool, int]:
        names = next(csv.reader([header], delimiter=sign, skipinitialspace=True))
        return _key(column) in map(_key, names), len(names)

    return max(signs, key=fit)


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
