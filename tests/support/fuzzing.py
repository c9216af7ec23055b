"""What the fuzzing tests share. They are quick and seeded; `FUZZ=100` runs 100 times as many examples, and new ones."""

import os
from itertools import pairwise

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

TIMES = int(os.environ.get("FUZZ", 1))
words = st.text(
    st.sampled_from("ab \n\t\r\"'\\/{}[]<>:,=$%#*.^|-0é中🙂\x00\x7f\u2028") | st.characters(codec="utf-8"), max_size=6
)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | words
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=6)


def fuzzed(examples):
    return settings(
        max_examples=examples * TIMES,
        derandomize=TIMES == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def cut(rng, whole):
    places = [0, *sorted(rng.choices(range(len(whole) + 1), k=rng.randrange(30))), len(whole)]
    return [whole[start:end] for start, end in pairwise(places)]


def spoiled(rng, value, odd):
    """A copy in which one value, at any depth, is `odd`, repeated or gone."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return odd
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (chance := rng.random()) < 0.1:
        del copy[key]
    elif chance < 0.15 and isinstance(copy, list):
        copy.insert(rng.randrange(len(copy)), copy[key])
    else:
        copy[key] = spoiled(rng, value[key], odd)
    return copy
