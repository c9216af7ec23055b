"""Writes the table of docs/features.md from pytest's reports of the matrix: `python -m tests.matrix.table REPORT...`"""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

from tests.matrix.choices import CHOICES, FAMILIES, REFUSED, possible

PAGE = Path(__file__).parents[2] / "docs" / "features.md"
COLUMNS = {  # a choice, and its values that must all have run
    "prefix cache": ("cache", [True]),
    "chunks": ("chunks", [True]),
    "preemption": ("pressure", [True]),
    "aborts": ("aborts", [True]),
    "grammars": ("grammar", [True]),
    "penalties": ("penalties", [True]),
    "log-probabilities": ("logprobs", ["output", "prompt"]),
    "lookup": ("drafter", ["lookup"]),
    "draft models": ("drafter", ["sibling", "stranger"]),
    "its own drafter": ("drafter", ["assistant", "built-in"]),
    "trees": ("drafts", ["tree"]),
    "FP8, int8, int4": ("quantization", CHOICES["quantization"][1:]),
    "FP8 cache": ("fp8_cache", [True]),
    "ranks": ("ranks", [True]),
}


def read_report(path):
    """Each case that was not skipped, and whether it passed."""
    return [
        (json.loads(found.get("value")), test.find("failure") is None and test.find("error") is None)
        for test in ElementTree.parse(path).iter("testcase")
        if (found := test.find("properties/property[@name='case']")) is not None and test.find("skipped") is None
    ]


def cell(family, name, values, reports):
    if any((family, name, value) in REFUSED for value in values):
        return "refused"
    if not (values := [value for value in values if possible({"family": family, name: value})]):
        return "has none"
    outcomes = [
        [passed for case, passed in report if (case["family"], case[name]) == (family, value)]
        for report in reports
        for value in values
    ]
    return "FAILS" if not all(map(all, outcomes)) else "works" if all(outcomes) else "not run"


def table(reports):
    rows = [["family", *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    rows += [[title, *(cell(family, *own, reports) for own in COLUMNS.values())] for family, title in FAMILIES.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_table(page, reports):
    lines = page.splitlines(keepends=True)
    rows = [index for index, line in enumerate(lines) if line.startswith("|")]
    return "".join([*lines[: rows[0]], table(reports), *lines[rows[-1] + 1 :]])


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(), [read_report(path) for path in sys.argv[1:]]))
