"""Random launch lines and files, which are read or refused in one line. FUZZ=100 runs long."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from plait.cli.launch import read_launch
from plait.cli.options import SERVE_GROUPS
from plait.config.flags import NAMES, as_flag
from plait.config.launch import launch_configs
from plait.protocol.errors import ConfigError
from tests.batch.test_fuzz import DAMAGE, ENCODINGS, NEWLINES, damaged, fuzz, saved
from tests.cli.test_launch import YAML

KNOWN = [*(name for group in SERVE_GROUPS.values() for name in group if name != "config"), *NAMES]
FLAGS = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "", "no_"]),
    st.sampled_from(KNOWN),
    st.sampled_from(["", "", "", ".a", ".a.b"]),
)
WORDS = st.sampled_from(
    [
        *(
            "0",
            "1",
            "-1",
            "0.5",
            "0,5",
            "1e999",
            "nan",
            "9" * 5000,
            "32K",
            "9" * 9 + "M",
            "٣",
            "true",
            "auto",
            "cuda:1",
        ),
        *("", " ", "-", "--", "{}", "[]", '{"a": 1}', '["a"]', "[" * 5000, "é", "\udcff", "\0", "%s", "-tp", "-O3"),
    ]
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers() | st.floats() | st.dates() | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS | st.integers(), inner, max_size=2),
    max_leaves=3,
)
SOUND = {
    "port": st.integers(0, 65535),
    "max-model-len": st.integers(1, 1 << 30),
    "gpu-memory-utilization": st.floats(0.001, 1),
    "tokenizer": st.text("aé€ #:'\"\\/", min_size=1),
    "hf-overrides": st.just('{"a": "é"}'),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "launch.yaml"


def configs(*words):
    return launch_configs(read_launch(["m", *map(str, words)])[0])


@fuzz
@given(st.lists(st.tuples(FLAGS.map(as_flag), st.lists(WORDS, max_size=2), st.booleans()), max_size=3))
def test_any_line(flags):
    words = []
    for flag, values, joined in flags:
        words += [f"{flag}={values[0]}"] if joined and values else [flag, *values]
    with suppress(ConfigError):
        assert configs(*words)[0].model_path


@fuzz
@given(st.dictionaries(FLAGS, VALUES, max_size=2))
def test_any_file(file, flags):
    file.write_text(yaml.safe_dump(flags))
    with suppress(ConfigError):
        config, settings = configs("--config", file)
        assert json.dumps([config.model_path, settings.redacted()])


@fuzz
@given(DAMAGE, ENCODINGS)
def test_a_damaged_file(file, damage, encoding):
    file.write_bytes(damaged(saved(YAML, encoding), damage))
    with suppress(ConfigError):
        assert configs("--config", file)[0].model_path == "m"


@fuzz
@given(st.fixed_dictionaries({}, optional=SOUND), ENCODINGS, NEWLINES)
def test_a_file_saved_in_any_way_means_what_its_line_does(file, flags, encoding, newline):
    text = yaml.safe_dump(flags, allow_unicode=True, width=1 << 20)
    file.write_bytes(saved(text.replace("\n", newline), encoding))
    assert configs("--config", file) == configs(*(f"--{name}={value}" for name, value in flags.items()))
