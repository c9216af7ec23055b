"""Inputs that Python's and pyarrow's own writers made from random rows, and damaged ones. FUZZ=100 runs long."""

import csv
import io
import json
from contextlib import redirect_stderr, suppress

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from plait.batch.output import open_output
from plait.batch.rows import Source
from plait.protocol.errors import ConfigError
from tests.batch.test_files import read
from tests.support.fuzzing import fuzzed

fuzz = fuzzed(40)

AWKWARD = ['"', '""', ",", ";", "\t", "|", "\n", "\r\n", "\r", " ", "\\", "é", "€", "\x85", "\u2028", "\0", "a", "sep="]
PROMPTS = st.lists(st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join).filter(str.strip), min_size=1)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
NEWLINES = st.sampled_from(["\n", "\r\n", "\r\n\r\n"])
HEADERS = st.lists(st.sampled_from(["id", "année", "a b"]), unique=True).flatmap(
    lambda others: st.permutations([*others, "prompt"])
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def saved(text, encoding):
    return ("\ufeff" * (encoding == "utf-16-be") + text).encode(encoding)


def numbered(prompts):
    return [(str(number), prompt) for number, prompt in enumerate(prompts, 1)]


@fuzz
@given(PROMPTS, ENCODINGS, NEWLINES, st.booleans(), st.booleans())
def test_json_lines(folder, prompts, encoding, newline, escaped, bare):
    lines = [json.dumps(prompt if bare else {"prompt": prompt}, ensure_ascii=escaped) for prompt in prompts]
    assert read(folder / "in.txt", saved(newline.join(lines), encoding)) == numbered(prompts)


@fuzz
@given(PROMPTS, HEADERS, ENCODINGS, st.sampled_from(",;\t|"), st.booleans(), st.booleans(), st.booleans())
def test_a_table_that_a_spreadsheet_wrote(folder, prompts, header, encoding, sign, quoted, named, tsv):
    if len(header) == 1 and not named:  # so that nothing shows the separator
        sign = "\t" if tsv else ","
    text = io.StringIO(f"sep={sign}\r\n" * named, newline="")
    text.seek(0, io.SEEK_END)
    quoting = csv.QUOTE_ALL if quoted else csv.QUOTE_MINIMAL
    writer = csv.DictWriter(text, header, extrasaction="ignore", delimiter=sign, quoting=quoting)
    writer.writeheader()
    writer.writerows({"id": id, "prompt": prompt} for id, prompt in numbered(prompts))
    try:
        found = read(folder / ("in.tsv" if tsv else "in.csv"), saved(text.getvalue(), encoding))
    except ConfigError as error:
        assert tsv and sign == "\t" and "look like several" in str(error)
    else:
        assert found == numbered(prompts)


@fuzz
@given(st.lists(st.text('ab "', min_size=1, max_size=4).filter(str.strip), min_size=1), st.sampled_from(",\t"))
def test_stray_quotes_never_join_rows_silently(folder, prompts, sign):
    text = "".join(f"{id}{sign}{prompt}\n" for id, prompt in [("id", "prompt"), *numbered(prompts)])
    with suppress(ConfigError), redirect_stderr(io.StringIO()) as said:
        found = read(folder / ("in.csv" if sign == "," else "in.tsv"), text)
        assert [id for id, _ in found] == [id for id, _ in numbered(prompts)] or "join lines" in said.getvalue()


def parquet_bytes(prompts):
    parquet.write_table(pyarrow.table({"prompt": prompts}), sink := io.BytesIO(), row_group_size=2)
    return sink.getvalue()


SAMPLES = {
    "in.jsonl": b'{"id": 1, "prompt": "a"}\n{"url": "/encode", "method": "POST", "body": {"text": [1e3]}}\n"b"\n',
    "in.csv": b'id,prompt\r\n1,"a\n""b"""\r\n2,c\r\n',
    "in.tsv": 'id\tprompt\n1\t"a\nb"\n2\tc\n'.encode("utf-16"),
    "in.parquet": parquet_bytes(["a", "b", None]),
}
DAMAGE = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=3)


def damaged(data, damage):
    for share, length, replacement in damage:
        start = int(share * len(data))
        data = data[:start] + replacement + data[start + length :]
    return data


@pytest.mark.parametrize("name", SAMPLES)
@fuzz
@given(DAMAGE)
def test_a_damaged_file_is_read_or_refused_by_name(folder, name, damage):
    try:
        assert read(folder / name, damaged(SAMPLES[name], damage))
    except ConfigError as error:
        assert name in str(error)


@fuzz
@given(DAMAGE, st.floats(0, 1))
def test_resuming_drops_only_a_last_part_or_refuses_and_changes_nothing(folder, damage, kept):
    (folder / "in").write_text('"a"\n"b"\n"c"\n')
    source, path = Source(folder / "in", "model", {}), folder / "out"
    whole = b"".join(b'{"id":"%s","error":null}\n' % row.id.encode() for row in source)
    path.write_bytes(before := damaged(whole[: int(kept * len(whole))], damage))
    try:
        with open_output(path) as output:
            output.resume(iter(source))
    except ConfigError:
        assert path.read_bytes() == before
    else:
        assert path.read_bytes() == before[: before.rfind(b"\n") + 1]
        ids = [json.loads(line)["id"] for line in path.read_bytes().split(b"\n")[:-1]]
        assert ids == [row.id for row in source][: output.rows]
