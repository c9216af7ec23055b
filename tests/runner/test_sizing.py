"""How memory is divided, for a model of Llama-3.2-1B's shape on devices that are only numbers."""

import json

import pytest

from plait import ConfigError
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.families.llama import FAMILY
from plait.config.sizing import choose_limits
from plait.runner import device
from tests.support.cores import preset_of

GIB = 1 << 30
WEIGHTS = 2 * GIB
SLAB = 16 * 32 * 1024  # a page of 16 tokens, at 32 KiB each
CONTEXT = 131072


@pytest.fixture
def limits(tmp_path):
    config = {"architectures": FAMILY.architectures, **FAMILY.presets["llama-3.2-1b"]}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def choose(free, gpu=True, **options):
        config = EngineConfig.parse({"model_path": tmp_path, **options})
        return choose_limits(draw_up(config), gpu=gpu, free=int(free * GIB), weights=WEIGHTS)

    return choose


@pytest.mark.parametrize(("gpu", "rows", "chunk", "share"), [(True, 256, 8192, 0.95), (False, 64, 512, 0.25)])
def test_defaults(limits, gpu, rows, chunk, share):
    chosen, everything = limits(80, gpu), limits(80, gpu, mem_fraction_static=1)
    assert (chosen.rows, chosen.step_tokens, chosen.request_tokens) == (rows, chunk, CONTEXT)
    assert chosen.slabs == int(everything.slabs * share)
    assert 75 * GIB < everything.slabs * SLAB < 78 * GIB


def test_steps_beside_streams_are_short_unless_their_size_is_given(limits):
    assert limits(80).short_step_tokens == 1024
    assert limits(80, chunked_prefill_size=8192).short_step_tokens >= 8192


def test_a_cpu_takes_more_than_its_share_to_hold_one_whole_context(limits):
    assert limits(8, gpu=False).slabs * 16 == CONTEXT


@pytest.mark.parametrize("gpu", [True, False])
def test_the_longest_request_shrinks_to_what_fits(limits, gpu):
    chosen = limits(5, gpu)
    assert 1000 < chosen.request_tokens == chosen.slabs * 16 < 3 * GIB // SLAB * 16


def test_default_limits_shrink_rather_than_stop_the_launch(limits):
    shrunk = limits(3.7)
    assert (shrunk.rows, shrunk.step_tokens) == (64, 2048) and shrunk.request_tokens > 1000
    with pytest.raises(ConfigError, match="does not fit"):
        limits(3.7, max_running_requests=256, chunked_prefill_size=8192)


def test_mem_fraction_static_covers_weights_and_cache(limits):
    assert (limits(80, mem_fraction_static=0.5).slabs + 1) * SLAB + WEIGHTS == 40 * GIB


@pytest.mark.parametrize(("tokens", "held"), [(1, 16), (512, 512), (513, 528)])
def test_max_total_tokens_is_rounded_up_to_pages(limits, tokens, held):
    chosen = limits(80, max_total_tokens=tokens)
    assert chosen.slabs * 16 == chosen.request_tokens == held


def test_max_total_tokens_leaves_room_for_snapshots_and_more_requests_where_memory_allows():
    blueprint = preset_of("jet-nemotron-2b", max_total_tokens=100_000)
    memory = blueprint.memory
    roomy, tight = (choose_limits(blueprint, gpu=True, free=free * GIB, weights=2 * WEIGHTS) for free in (80, 8))
    least = memory.slabs_to_hold(100_000, 8192)
    assert roomy.slabs == least + 99 + 8  # states, and windows for every token
    assert least < tight.slabs < roomy.slabs and 100_000 <= tight.request_tokens == roomy.request_tokens < 112_000


def test_a_step_has_room_for_every_row_and_without_chunks_for_the_longest_prompt(limits):
    assert limits(80, chunked_prefill_size=16, max_running_requests=100).rows == 16
    assert limits(80, chunked_prefill_size=-1).step_tokens == CONTEXT
    assert limits(80, chunked_prefill_size=-1, max_total_tokens=512).step_tokens == 512


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (2.5, {}, "does not fit: 2.0 GiB of bfloat16 weights .* the 2.5 GiB that is free; use a smaller model"),
        (80, {"max_total_tokens": 1 << 22}, "max_total_tokens=4194304 needs 128.0 GiB.*lower it"),
        (80, {"mem_fraction_static": 0.01}, "mem_fraction_static=0.01 .* raise it"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_sizes(limits, free, options, message):
    with pytest.raises(ConfigError, match=message):
        limits(free, **options)


def test_a_containers_limit_bounds_free_memory(tmp_path, monkeypatch):
    limit, statistics, cpu = tmp_path / "memory.max", tmp_path / "memory.stat", device.choose_device("cpu")
    monkeypatch.setattr(device, "_CGROUP_FILES", [(limit, statistics, "anon")])
    statistics.write_text("anon 300\nfile 600\n")
    limit.write_text("1000\n")
    assert device.free_bytes(cpu) == 700
    limit.write_text("max\n")
    assert device.free_bytes(cpu) > 1000


@pytest.mark.parametrize(("steps", "rows"), [(None, 256), (3, 256), (4, 204), (16, 60), (62, 16)])
def test_long_rounds_take_rows_and_not_the_cache(steps, rows):
    blueprint = preset_of("gemma-4-31b", speculative_algorithm="NGRAM", speculative_num_steps=steps)
    chosen = choose_limits(blueprint, gpu=True, free=78 * GIB, weights=57 * GIB)
    assert chosen.rows == rows and chosen.slabs * blueprint.memory.slab_bytes > 12 * GIB
