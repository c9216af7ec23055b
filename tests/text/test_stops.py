import re
from itertools import accumulate, count, pairwise
from string import ascii_uppercase

import pytest
from hypothesis import assume, given, note
from hypothesis import strategies as st

from plait import RequestError
from plait.text.stops import Patience, StopFinder, compile_stop
from tests.support.fuzzing import cut, fuzzed


def released(pieces, strings=(), patterns=(), keep_stop=False):
    """What each piece lets through, and the stop that matched."""
    finder, sent = StopFinder(strings, [compile_stop(pattern) for pattern in patterns], keep_stop), []
    for piece in pieces:
        sent.append(finder.push(piece))
        if finder.matched is not None:
            return sent, finder.matched
    return [*sent, finder.flush()], None


@pytest.mark.parametrize("kind", ["strings", "patterns"])
def test_only_what_could_begin_a_stop_is_held(kind):
    stop = {kind: ["DEFGHIJ"]}
    assert released(ascii_uppercase, **stop) == (["A", "B", "C", *[""] * 7], "DEFGHIJ")
    assert released("CDEDX", **stop) == (["C", "", "", "DE", "DX", ""], None)
    assert released("CDE", **stop) == (["C", "", "", "DE"], None)


@pytest.mark.parametrize("stops", [["a", "is"], ["is", "a"], [" is a", "is"]])
def test_the_stop_that_completes_first_wins(stops):
    assert released([" is a"], stops) == released([" is a"], patterns=stops) == ([" "], "is")
    assert released([" is a"], stops, keep_stop=True) == ([" is"], "is")


def test_a_pattern_stops_at_its_shortest_match_and_may_look_behind():
    assert released(["ab123"], patterns=[r"\d+"]) == (["ab"], "1")
    assert released("y xy", patterns=["(?<=x)y"]) == (["y", " ", "x", ""], "y")


@fuzzed(100)
@given(st.lists(st.text("abc", max_size=9), max_size=8), st.lists(st.text("abc", min_size=1), min_size=1, max_size=3))
def test_any_cutting_of_a_text_stops_at_the_same_place(pieces, stops):
    text = "".join(pieces)
    spans = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(spans)[1]] if spans else text
    assert "".join(released(pieces, stops)[0]) == expected
    assert "".join(released(pieces, patterns=map(re.escape, stops))[0]) == expected


ATOMS = ["a", "b", "é", " ", r"\n", ".", "[^a]", "a+", "b*", "a?", ".*", "(ab|b)", "a{2}"]
EMPTY = ["^", "(?m:^)", "(?<=a)", "(?<!b)", r"\b", "$", "(?=a)", "(?!a)"]


@fuzzed(150)
@given(
    st.lists(st.sampled_from(ATOMS + EMPTY), min_size=1, max_size=4),
    st.text("abé \n", max_size=40),
    st.randoms(use_true_random=True),
)
def test_a_pattern_stops_where_a_beginning_of_the_text_first_matches_it(atoms, text, rng):
    """What looks ahead, such as `$`, sees the text as it stands after each piece."""
    pattern, pieces = "".join(atoms), cut(rng, "-" * rng.choice([0, 40]) + text)
    assume(not all(atom in EMPTY or atom[-1] in "*?" for atom in atoms))
    text, ends = "".join(pieces), accumulate(map(len, pieces), initial=0)
    last = next((range(a + 1, b + 1) for a, b in pairwise(ends) if re.search(pattern, text[:b])), ())
    first = next(filter(None, (re.search(pattern, text[:end]) for end in last)), None)
    sent, matched = released(pieces, patterns=[pattern])
    note(repr((pattern, pieces, sent, matched, first)))
    assert ("".join(sent), matched) == ((text[: first.start()], first[0]) if first else (text, None))


def test_a_pattern_may_look_behind_as_far_as_it_likes():
    assert released("<a>" + "word " * 100 + ".", patterns=[r"(?<=<a>.*)\."])[1] == "."


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(", "not a regular expression"),
        ("a*", "matches empty text"),
        ("(a{999}){999}", "use smaller counts"),
        ("a{999}(?#){999}", "use smaller counts"),
        ("(?ix)a{4 000 000}", "verbose mode"),
    ],
)
def test_an_unusable_pattern_is_refused(pattern, message):
    with pytest.raises(RequestError, match=message):
        compile_stop(pattern)


def test_a_pattern_that_backtracks_without_end_is_given_up():
    with pytest.raises(RequestError, match="takes too long to match"):
        released(["a" * 200 + "!"], patterns=[r"(a|aa)+\1\d"])


def test_counts_side_by_side_are_not_multiplied():
    assert released(["1-" + "2" * 300], patterns=[r"\d{1}-\d{100}\d{200}"])[1] == "1-" + "2" * 300


def test_many_slow_searches_are_given_up_but_not_many_quick_ones(monkeypatch):
    monkeypatch.setattr("time.thread_time", count(step=0.0005).__next__)
    assert released("a" * 1000, patterns=["b"])[1] is None
    with pytest.raises(RequestError, match="takes too long to match"):
        released("a" * 1000, patterns=["b"] * 64)


def test_the_samples_of_a_call_share_their_time_for_patterns(monkeypatch):
    monkeypatch.setattr("time.thread_time", count(step=0.03).__next__)  # each search takes that long
    patience = Patience()
    finders = [StopFinder([], [compile_stop("x")], False, patience) for _ in range(8)]
    with pytest.raises(RequestError, match="too long"):
        for finder in finders:
            finder.push("a")
    assert StopFinder([], [compile_stop("x")], False).push("a") == "a"
