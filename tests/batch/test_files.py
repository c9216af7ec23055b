"""Inputs as people save them."""

import csv
import gzip
import json
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from plait.batch import files
from plait.batch.rows import Source
from plait.protocol.errors import ConfigError

CLEAN = [("a", 'Café, "noir"; ou\nthé?'), ("7", "Two\u2028parts")]
JSON_LINES = "".join(json.dumps({"id": id, "prompt": prompt}, ensure_ascii=False) + "\n" for id, prompt in CLEAN)
CSV = 'id#prompt#other\na#"Café, ""noir""; ou\nthé?"#1\n7#Two\u2028parts#\n'


def read(path, data=None, **columns):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    source = Source(path, "model", {}, **columns)
    total, rows = source.check(), list(source)
    assert total == len(rows)
    return [(row.custom_id, row.problem or json.loads(row.body)) for row in rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", JSON_LINES),
        ("in.txt", "\r\n" + JSON_LINES.replace("\n", "\r\n \r\n\ufeff").rstrip("\ufeff\r\n ")),
        *[("in.csv", CSV.replace("#", sign)) for sign in (",", ";", "\t", "|", ", ")],
        ("in.csv", "sep=;\r\n" + CSV.replace("#", ";").replace("other", '"two\nlines"')),
        ("in.csv", ",,\n" + CSV.replace("#", ",").replace("1\n", "1,,\n")),
        ("IN.TSV", "\n" + CSV.replace("#", "\t").replace("prompt", "Prompt ").replace("1\n", "1\r\n\t\t\r\n\r\n")),
    ],
)
def test_saved_in_any_way_it_reads_the_same(tmp_path, name, text, encoding):
    assert read(tmp_path / name, text.encode(encoding)) == CLEAN


def test_parquet(tmp_path, monkeypatch):
    path, messages = tmp_path / "in.parquet", [{"role": "user", "content": "hi"}]
    table = {"key": [4, 5, 6], "text": ["é", None, "z"], "messages": [messages] * 3, "blob": [[b"x"]] * 3}
    parquet.write_table(pyarrow.table(table), path, row_group_size=2)
    first, second, third = read(path, prompt_column="text", id_column="key")
    assert (first, third) == (("4", "é"), ("6", "z")) and "has no 'text'" in second[1]
    assert read(path, prompt_column="messages") == [(id, messages) for id in "123"]
    with pytest.raises(ConfigError, match="store them as text"):
        read(path, prompt_column="blob")
    monkeypatch.setattr(files, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"plait\[parquet\]"):
        read(path)


def test_a_bad_parquet_cell_harms_no_other_row(tmp_path):
    prompts = pyarrow.array([b"a", b"caf\xe9", b"c", b"d"]).view(pyarrow.string())
    ids = pyarrow.array([0, 1000, 2**62, 3000], pyarrow.timestamp("ms"))
    parquet.write_table(pyarrow.table({"prompt": prompts, "id": ids}), tmp_path / "in.parquet")
    first, text, stamp, last = read(tmp_path / "in.parquet")
    assert (first, last) == (("1970-01-01 00:00:00", "a"), ("1970-01-01 00:00:03", "d"))
    assert text[0] == "1970-01-01 00:00:01" and "'prompt' cannot be read (it is not UTF-8" in text[1]
    assert stamp[0] == "3" and "'id' cannot be read" in stamp[1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"{'prompt': 1}", "not valid JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[1]", "neither a JSON object"),
        (b"[" * 5000, "nested more than 64"),
        (b'"%s"' % (b"x" * 25_000), "over the limit"),
        (b'{"text": "x"}', "has no 'prompt'"),
        (b'{"prompt": 5}', "must be text"),
        (b'{"url": "/v1/completions"}', "an object as its body"),
        (b'{"method": "GET", "url": "/v1/models", "body": {}}', "use POST"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_harms_no_other(tmp_path, monkeypatch, line, words):
    monkeypatch.setattr(files, "MAX_LINE", 10_000)
    before, bad, after = read(tmp_path / "in.jsonl", b'"x"\n%s\n"y"\n' % line)
    assert (before, after) == (("1", "x"), ("3", "y")) and words in bad[1]


@pytest.mark.parametrize("header", ["prompt", "id\tprompt"])
def test_a_tsv_that_quotes_nothing(tmp_path, capsys, header):
    prompts = ['"open', "a, b; c", '"Hi" she said', 'size 5"', '"never closed', "last"]
    lines = [f"{number}\t" * ("id" in header) + prompt for number, prompt in enumerate(prompts, 1)]
    assert read(tmp_path / "in.tsv", "\r\n".join([header, *lines])) == list(zip("123456", prompts, strict=True))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "prompt", "warnings"),
    [
        (["id", "prompt"], '"Hi"\n\nshe said', 0),
        (["prompt", "id"], "a\nb", 0),
        (["id", "prompt"], "def f():\n\treturn 1", 1),
        (["prompt"], "a\nb", 1),
    ],
)
def test_a_tsv_from_a_spreadsheet_warns_where_its_quotes_could_be_strays(tmp_path, capsys, header, prompt, warnings):
    with (tmp_path / "in.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, header, extrasaction="ignore", dialect="excel-tab")
        writer.writeheader()
        writer.writerows({"id": id, "prompt": prompt} for id in "12")
    assert read(tmp_path / "in.tsv") == [("1", prompt), ("2", prompt)]
    assert capsys.readouterr().err.count("Double quotes join lines") == warnings


def test_an_unquoted_separator_does_not_cut_a_prompt_silently(tmp_path):
    first, bad, end, last = read(tmp_path / "in.csv", '\nprompt\n"a\nb"\nc, d\nDear Ada,\n e\n')
    assert (first, last) == (("1", "a\nb"), ("4", " e"))
    assert "Line 5 has 2 fields" in bad[1] and "Line 6 has 2 fields" in end[1]


def test_two_stray_quotes_in_a_csv_bring_a_warning(tmp_path, capsys):
    assert len(read(tmp_path / "in.csv", 'id,prompt\n1,"open\n2,second\n3,size 5"\n4,last\n')) == 2
    assert "Double quotes join lines 2 to 4" in capsys.readouterr().err


def test_two_stray_quotes_among_padded_rows_bring_a_warning(tmp_path, capsys):
    assert len(read(tmp_path / "in.tsv", 'id\tprompt\n1\t"open\t\n2\tmid\t\n3\t5"\t\n4\tok\t\n')) == 2
    assert "Double quotes join lines 2 to 4" in capsys.readouterr().err


def test_a_space_inside_a_quoted_name_strips_no_prompt(tmp_path):
    assert read(tmp_path / "in.csv", 'id,prompt,"a, b"\n1,  indented,x\n') == [("1", "  indented")]


def test_quotes_that_never_close_take_one_reading_of_the_file(tmp_path, monkeypatch):
    reader, parsed = csv.reader, []
    monkeypatch.setattr(csv, "reader", lambda lines, **form: reader((parsed.append(x) or x for x in lines), **form))
    (path := tmp_path / "in.tsv").write_text("id\tprompt\n" + '5"\t"open\n' * 1000)
    assert list(files.records(path, ["prompt"])) == [{"prompt": '"open'}] * 1000 and len(parsed) < 1010


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("in.jsonl", None, "does not exist"),
        (".", None, "not a regular file"),
        ("in.jsonl", "\n", "no rows"),
        ("in.json", json.dumps([{"prompt": "x"}], indent=1), "on one line"),
        ("in.jsonl.gz", gzip.compress(b'"x"', mtime=0), "not UTF-8"),
        ("in.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("in.csv", "id;text\n1;x\n", r"no column 'prompt'.*\['id', 'text'\]"),
        ("in.csv", "prompt,prompt\nx,y\n", "two columns"),
        ("in.csv", 'prompt\nx\n"y\nz\n', "not valid CSV from line 3"),
        ("in.csv", 'id\tprompt\n1\t"Hi" she said\n', r"line 2 \('\\t' expected"),
        ("in.tsv", 'id\tprompt\n1\t"open quote\n2\tsecond\n3\tsize 5"\n4\tlast\n', "lines 2 to 4 .* look like several"),
        ("in.csv", "prompt\n" + "x" * 10_001, "over the limit"),
        ("in.csv", 'prompt\n"' + 'x","\n' * 3000, "from line 2 .*over the limit"),
        ("in.parquet", "prompt\nx\n", "cannot be read as Parquet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used(tmp_path, monkeypatch, name, data, words):
    monkeypatch.setattr(files, "MAX_LINE", 10_000)
    with pytest.raises(ConfigError, match=words):
        read(tmp_path / name, data)


def test_a_line_of_too_many_values_is_never_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(ConfigError, match="more than 500,000 strings, lists and objects"):
        read(tmp_path / "in.jsonl", '{"prompt": [%s[]]}' % ("[]," * 500_000))


def test_a_huge_line_is_never_held(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 10_000)
    (path := tmp_path / "in.jsonl").write_bytes(b"x" * 10_000_000 + b'\n"y"')
    tracemalloc.start()
    rows, (_, peak) = read(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows[1] == ("2", "y") and peak < 1_000_000


def test_ids_stay_as_stored_outputs_have_them(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('"é"\n{"custom_id": "b", "url": "/encode", "body": {"text":"x"}}\n[]')
    assert [row.id for row in Source(path, "model", {"temperature": 0.0, "raw": True})] == [
        "batch_req_1_e0fcc88c9ffa366e",
        "batch_req_2_1e785cec7749cce1",
        "batch_req_3_14be30a90259769c",
    ]
