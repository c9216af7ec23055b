"""Whatever a model's JSON files hold, it is described, planned and outlined, or refused with a `ConfigError`.

`FUZZ=100` runs 100 times as many examples, and new ones each time.
"""

import json
import math
import re
import tempfile
from functools import cache
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait.checkpoint.files import list_tensors
from plait.checkpoint.loader import survey_model
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.families import all_families
from plait.config.gpus import find_gpu
from plait.config.plan import make_plan
from plait.config.pooling import scores_by_sigmoid
from tests.support.checkpoints import REFERENCES, VARIANTS, transformers_config
from tests.support.fuzzing import fuzzed

SOURCE = Path(plait.__file__).parent
READERS = [path for part in ("config", "layers", "models") for path in sorted((SOURCE / part).rglob("*.py"))]
READERS = [path for path in READERS if path.stem not in ("engine", "flags", "logs", "server")]
WORDS = sorted({word for path in READERS for word in re.findall(r'"(\w{3,})"', path.read_text())})
NUMBERS = [-1, 0, 1, 2, 3, 7, 64, 1000, 4096, 1 << 28, 1 << 31, 10**400, 0.5, 1e-320, 1e29, 1e308, math.inf, math.nan]
ODD = [None, True, False, "", "8", "é\n\0", "\ud800", "9" * 500, "../x", "re:(a*)*b", [], {}]
SCALARS = st.sampled_from(NUMBERS) | st.sampled_from(ODD) | st.sampled_from(WORDS)
FLAT = SCALARS | st.builds(lambda value, count: [value] * count, SCALARS, st.sampled_from([1, 2, 6, 5000]))
VALUES = st.sampled_from(NUMBERS) | FLAT | st.dictionaries(st.sampled_from(WORDS), FLAT, max_size=3)
MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
SIDE_FILES = {
    "generation_config.json": {"eos_token_id": [1, 2], "temperature": 0.6, "top_k": 20, "top_p": 0.9},
    "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["a*"]}},
    "model.safetensors.index.json": {"weight_map": {"model.norm.weight": "1.safetensors", "mtp.layers.0.a": "2"}},
    "config_sentence_transformers.json": {"activation_fn": "torch.nn.Sigmoid"},
}
POOLING_FILES = {
    "modules.json": [{"type": f"models.{kind}", "path": path} for kind, path in MODULES.items()],
    "1_Pooling/config.json": {"pooling_mode": ["mean", "cls"], "pooling_mode_max_tokens": False},
    "2_Dense/config.json": {"out_features": 8, "bias": True, "activation_function": "torch.nn.Tanh"},
    "sentence_bert_config.json": {"max_seq_length": 128, "do_lower_case": False},
    "tokenizer_config.json": {"model_max_length": 512},
}


@cache
def configs():
    made = [transformers_config(name) for name in VARIANTS if name != "jet-nemotron"]
    for name in ("BertModel", "RobertaForSequenceClassification", "DistilBertModel"):
        made.append((getattr(transformers, name).config_class(num_hidden_layers=2), getattr(transformers, name)))
    found = [json.loads(config.to_json_string()) | {"architectures": [kind.__name__]} for config, kind in made]
    found += [json.loads(path.read_text()) for path in sorted(REFERENCES.parent.glob("*/*/config.json"))]
    others = [name for family in all_families().values() for name in family.architectures[:1]] + ["NovelForCausalLM"]
    return found, others


def places(value):
    """Every object and list within, itself included."""
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value[:3]:
            yield from places(inner)


@st.composite
def folders(draw):
    known, architectures = configs()
    files = {"config.json": known[draw(st.integers(0, len(known) - 1))]}
    files |= draw(st.sampled_from([{}, {}, POOLING_FILES, *({name: own} for name, own in SIDE_FILES.items())]))
    files = json.loads(json.dumps(files))
    if draw(st.integers(0, 5)) == 5:
        files["config.json"]["architectures"] = [draw(st.sampled_from(architectures))]
    for _ in range(draw(st.integers(1, 3))):
        files = json.loads(json.dumps(files))  # a drawn list or object is shared with later examples
        name = draw(st.sampled_from(list(files)))
        within = [files[name]] * 2 * isinstance(files[name], dict) + list(places(files[name]))
        if not within or draw(st.integers(0, 30)) == 30:
            files[name] = draw(FLAT)
        elif isinstance(place := within[draw(st.integers(0, len(within) - 1))], list):
            at = draw(st.integers(0, len(place)))
            place[at : at + 1] = draw(st.lists(SCALARS, max_size=1))
        else:
            key = draw(st.sampled_from([key for key in place if key in WORDS] or WORDS) | st.sampled_from(WORDS))
            wrong = draw(VALUES | st.sampled_from(["dropped", "nested"]))
            old = place.pop(key, None)
            if wrong != "dropped":
                place[key] = {key: old} if wrong == "nested" else wrong
    return files


def use(folder):
    config = EngineConfig(model_path=str(folder))
    spec = plait.ModelSpec.from_pretrained(folder)
    json.dumps(spec.to_dict(), allow_nan=False)
    make_plan(spec, config, 1, find_gpu("h100"))
    blueprint = draw_up(config)
    if not blueprint.target.fallback:
        survey_model(blueprint.target.spec)
    scores_by_sigmoid(folder, spec.fields)
    list_tensors(blueprint.target.source)


@fuzzed(150)
@given(folders())
def test_any_files_give_a_model_or_a_short_refusal(files):
    with tempfile.TemporaryDirectory() as name:
        for file, value in files.items():
            (path := Path(name, file)).parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(value))
        try:
            use(Path(name))
        except plait.ConfigError as refusal:
            assert len(str(refusal).encode()) < 4000 and "\n" not in str(refusal)


YARN = {"rope_type": "yarn", "factor": 4}


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("MixtralForCausalLM", {"moe_intermediate_size": 10**400}, "'moe_intermediate_size' in"),
        ("MixtralForCausalLM", {"num_local_experts": 4096, "num_hidden_layers": 500}, "500 layers of 4096 experts"),
        ("LlamaForCausalLM", {"num_hidden_layers": 4096}, "'num_hidden_layers' in"),
        ("LlamaForCausalLM", {"eos_token_id": 10**400}, "'eos_token_id' in"),
        ("LlamaForCausalLM", {"rope_scaling": {**YARN, "beta_fast": 1e-320}}, "'beta_fast' in"),
        ("DeepseekV3ForCausalLM", {"rope_parameters": {**YARN, "mscale_all_dim": math.nan}}, "'mscale_all_dim' in"),
        ("Phi3ForCausalLM", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "'short_factor' in"),
        ("BertModel", {"model_max_length": 600}, "no embeddings for so many positions"),
        ("RobertaForSequenceClassification", {"pad_token_id": 600}, "no embeddings for so many positions"),
        ("BertModel", {"num_attention_heads": 7, "head_dim": 64}, "heads that do not fill its width"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_would_overflow_stall_or_read_past_a_table_is_refused_by_name(tmp_path, architecture, changes, message):
    config = next(own for own in configs()[0] if own["architectures"] == [architecture])
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(plait.ConfigError, match=message):
        use(tmp_path)
