"""What each rank holds of models of real shapes, surveyed without memory."""

from types import SimpleNamespace

import pytest

from plait.checkpoint.loader import survey_model
from plait.config.formats import Format
from plait.config.memory import plan_memory
from plait.config.weights import count_weights, stored_bytes
from tests.support.cores import preset_of


@pytest.mark.parametrize(
    ("preset", "ranks", "quantization"),
    [
        ("llama-3.1-8b", 8, None),
        ("gemma-4-e2b", 2, None),
        ("jet-nemotron-2b", 4, None),
        ("qwen3-30b-a3b", 4, {"quant_method": "awq", "bits": 4, "group_size": 128}),
        ("qwen3-30b-a3b", 8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("longcat-flash-lite", 8, None),
    ],
)
def test_the_largest_share_is_what_the_plan_counts(preset, ranks, quantization):
    """An expert of 768 has six groups of 128, which four ranks or eight cannot share evenly."""
    changes = {"quantization_config": quantization, "num_hidden_layers": 2} if quantization else {}
    spec = preset_of(preset, tp_size=ranks, json_model_override_args=changes).target.spec
    formats = None
    if quantization:
        formats = {name: own.format for name, own in survey_model(spec)[0].weights.items() if own.format}
        assert Format(*(("int4", 128, True) if ranks == 4 else ("fp8", 128))) in formats.values()
    memory = plan_memory(spec.split(ranks).layers, spec.dtype)
    surveys = [
        survey_model(spec, memory, formats, SimpleNamespace(index=at, count=ranks, reduce=None))[0]
        for at in (0, ranks - 1)
    ]
    surveys.append(survey_model(spec, memory, None, SimpleNamespace(index=1, count=ranks, reduce=None))[0])  # unopened
    planned = sum(stored_bytes(spec, own, ranks) for own in count_weights(spec))
    assert max(survey.bytes + survey.table_bytes for survey in surveys) == pytest.approx(planned, rel=0.06)
