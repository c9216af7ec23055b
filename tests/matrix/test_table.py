"""The cases hold every pair of choices, and the manual's table says no more than they show."""

import pytest

import plait
from tests.matrix.choices import REFUSED, all_pairs, draw_cases, pairs_of, possible
from tests.matrix.table import PAGE, cell, read_report, with_table

CASES = draw_cases(0)


def test_every_pair_of_choices_is_in_a_case():
    assert all(map(possible, CASES))
    assert set().union(*map(pairs_of, CASES)) == set(all_pairs())


def test_the_manual_has_the_table_that_passing_cases_give():
    page = PAGE.read_text()
    assert page == with_table(page, [[(case, True) for case in CASES]])


def test_a_cell_says_works_only_if_it_ran_and_passed(tmp_path):
    def says(*endings):
        case = """<properties><property name="case" value='{"family": "qwen3", "cache": true}'/></properties>"""
        (path := tmp_path / "report.xml").write_text(
            f"<suite>{''.join(f'<testcase>{case}{ending}</testcase>' for ending in endings)}</suite>"
        )
        return cell("qwen3", "cache", [True], [read_report(path)])

    assert [says(""), says(), says("<skipped/>"), says("", "<failure/>")] == ["works", "not run", "not run", "FAILS"]


@pytest.mark.parametrize(("family", "name", "value"), sorted(REFUSED))
def test_what_is_refused_says_why(tiny, family, name, value):
    with pytest.raises(plait.ConfigError, match="transformers"):
        plait.Engine(tiny(family).folder, **{"tp_size": 2} if name == "ranks" else {name: value})
