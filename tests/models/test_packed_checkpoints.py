"""Checkpoints that each format's own library wrote, against transformers on the weights that it dequantized."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from plait.checkpoint.contents import sort_out
from plait.checkpoint.files import _in_files
from plait.checkpoint.layouts import usual_layout
from plait.checkpoint.loader import survey_model
from plait.checkpoint.sources import FileWeights
from plait.config.formats import Format
from plait.config.weights import count_weights, stored_bytes
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import dequantize
from tests.models.test_quantized import scores
from tests.support.checkpoints import Oracle, greedy, random_ids
from tests.support.cores import OpenEngine, assert_replayed, meta, spec_of
from tests.support.drafters import LOOKUP, narrowed, rewrite_config
from tests.support.kernels import DEVICE, GPU, ints
from tests.support.ranks import split_engine

FOLDER = Path(__file__).with_name("quantized")
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.json"))
TOLERANCE = 5e-3  # of each log-probability: the scales of blocks and groups are kept in 16 bits
Q = "model.layers.0.self_attn.q_proj"


def errors(engine, name):
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    return (scores(engine, expected["ids"]) - torch.tensor(expected["logprobs"])).abs()


def contents_of(folder):
    spec = spec_of(folder)
    stored = usual_layout(_in_files([folder / "model.safetensors"]), spec.kin.renames)
    return spec, sort_out(stored, survey_model(spec)[0].weights, spec.quantization)


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_log_probabilities_of_its_dequantized_weights(name):
    """A CPU's kernels round the inputs of integer weights to 8 bits, so there the reference is the exact one."""
    [first, *_] = contents_of(FOLDER / name)[1].formats.values()
    engine, rounds = OpenEngine(FOLDER / name), not GPU and first.code.startswith("int")
    assert engine.runner.ops.name == engine.runner.device.type
    assert errors(OpenEngine(FOLDER / name, REFERENCE) if rounds else engine, name).max() < TOLERANCE
    assert not rounds or errors(engine, name).median() < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8-block", "awq-moe", "gptq", "mxfp4", "modelopt-nvfp4"])
def test_also_in_its_own_dtype(name):
    assert errors(OpenEngine(FOLDER / name, dtype="auto"), name).median() < 0.06


@pytest.mark.parametrize("name", ["fp8-block-hybrid", "gptq-moe", "mxfp4"])
def test_cache_hits_and_drafts_change_no_answer(name):
    prompt, options = [token * token % 61 for token in range(330)], {"kv_cache_dtype": "fp8"}
    plain, drafted = (OpenEngine(FOLDER / name, **options, **more) for more in ({}, LOOKUP))
    cold, warm = (plain.generate(prompt, narrowed(40)) for _ in range(2))
    assert meta([cold, warm], "cached_tokens") == [0, 320]
    result = drafted.generate(prompt, narrowed(40))
    assert cold["output_ids"] == warm["output_ids"] == result["output_ids"]
    assert result["meta_info"]["spec_verify_ct"] < 39
    assert_replayed(plain, 8)


@pytest.mark.parametrize("name", NAMES)
def test_the_config_foretells_what_is_packed_and_how(name):
    spec, contents = contents_of(FOLDER / name)
    loaded, planned = (
        survey_model(spec, formats=contents.formats)[0],
        sum(stored_bytes(spec, w) for w in count_weights(spec)),
    )
    assert loaded.bytes == pytest.approx(planned, rel=0.06)
    assert loaded.bytes == pytest.approx(survey_model(spec)[0].bytes, rel=0.06)
    assert all(".kv_b_proj." in own for own in loaded.widened)


@pytest.mark.parametrize("name", ["awq", "gptq", "ct-w4a16-asym", "fp8-block", "modelopt-nvfp4", "mxfp4"])
def test_any_rows_read_alike_whether_mapped_or_streamed(name, monkeypatch):
    spec, contents = contents_of(FOLDER / name)
    fills = survey_model(spec, formats=contents.formats)[0].fills
    monkeypatch.setattr("plait.checkpoint.sources._SLICE_ELEMENTS", 128 * 21)  # which ends within words and blocks
    sources = FileWeights(contents), FileWeights(contents, fills, torch.device("cpu"))
    for weight, share in fills:
        mapped, streamed = (torch.empty([axis.stop - axis.start for axis in share]) for _ in sources)
        for source, target in zip(sources, (mapped, streamed), strict=True):
            source.fill(target, weight, share)
        assert torch.equal(mapped, streamed), weight.name
    assert not sources[1]._due


@pytest.mark.parametrize("name", NAMES)
def test_the_gpus_layout_holds_the_same_weights(name):
    """Also where there is no GPU, whose kernel then runs in the interpreter."""
    packing = pytest.importorskip("plait.ops.cuda.packing")
    spec, contents = contents_of(FOLDER / name)
    source, fills = (
        FileWeights(contents, through=DEVICE if GPU else None),
        survey_model(spec, formats=contents.formats)[0].fills,
    )
    for weight, share in {(own.shape, own.format.group): (own, share) for own, share in fills if own.format}.values():
        [rows] = source.read(weight, share, torch.float32)
        last = packing.gather(packing.pack((len(rows), rows.inputs), [rows], False), ints([len(rows) - 1]))
        torch.testing.assert_close(last, dequantize(rows[-1:]))


def test_a_weight_that_must_be_widened_is_named(caplog):
    OpenEngine(FOLDER / "fp8-block")
    assert "Kept in float32, since no kernel reads them packed: 'model.layers.0.self_attn.kv_b_proj" in caplog.text


def test_random_weights_take_the_configs_format():
    engine = OpenEngine(FOLDER / "awq", load_format="dummy")
    assert engine.runner.limits.memory.weights == OpenEngine(FOLDER / "awq").runner.limits.memory.weights
    assert len(engine.generate([1, 2, 3], greedy(3))["output_ids"]) == 3


def changed(tmp_path, name, tensors=lambda tensors: None, **settings):
    folder = Path(shutil.copytree(FOLDER / name, tmp_path / name))
    stored, config = load_file(FOLDER / name / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors(stored)
    save_file({key: x.contiguous().clone() for key, x in stored.items()}, folder / "model.safetensors")
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def share_orders(tensors):
    """As one module has only one."""
    for first, *others in FUSED.values():
        for key in [key for key in tensors if first in key and key.endswith("g_idx")]:
            tensors |= {key.replace(first, other): tensors[key] for other in others}


def fuse(tensors):
    for whole, parts in FUSED.items():
        for key in [key for key in tensors if parts[0] in key]:
            pieces = [tensors.pop(key.replace(parts[0], part)) for part in parts]
            axis = int(key.endswith(("qweight", "qzeros", "scales")))  # of the outputs
            once = key.endswith(("g_idx", "weight_shape"))
            tensors[key.replace(parts[0], whole)] = pieces[0] if once else torch.cat(pieces, axis)


@pytest.mark.parametrize("name", ["gptq", "ct-w4a16-asym-actorder", "ct-fp8-channel", "ct-mxfp4"])
def test_fused_projections_give_what_separate_ones_do_also_over_ranks(tmp_path, name):
    ids, ops = [token % 61 for token in random_ids(30)], None if GPU else REFERENCE
    expected = scores(OpenEngine(changed(tmp_path / "apart", name, share_orders), ops), ids)
    folder = rewrite_config(changed(tmp_path, name, fuse), architectures=["Phi3ForCausalLM"])
    with split_engine(folder, 2, ops) as split:
        for engine in (OpenEngine(folder, ops), split):
            torch.testing.assert_close(scores(engine, ids), expected, atol=1e-3, rtol=0)


def test_one_half_of_a_gated_pair_may_be_left_alone(tmp_path):
    def widen(tensors):
        for module in ("model.layers.0.mlp.up_proj", "model.layers.0.self_attn.k_proj"):
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"].float() * tensors.pop(f"{module}.weight_scale")
            del tensors[f"{module}.input_scale"]

    assert errors(OpenEngine(changed(tmp_path, "fp8-tensor", widen)), "fp8-tensor").max() < TOLERANCE


def test_a_packed_output_layer_is_heeded_although_the_config_ties_it(tmp_path):
    folder = rewrite_config(changed(tmp_path, "gptq-8bit"), tie_word_embeddings=True)
    assert errors(OpenEngine(folder, REFERENCE), "gptq-8bit").max() < TOLERANCE


def test_a_shared_expert_with_a_gate_may_be_left_alone(tiny):
    settings = {"quant_method": "fp8", "modules_to_not_convert": ["shared_expert"]}
    spec = spec_of(tiny("qwen3-next").folder, json_model_override_args={"quantization_config": settings})
    assert len(survey_model(spec)[1]._last_mlp._mixtures) == 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plait.layers.experts._can_stack", lambda *arguments: False)
        engine, prompt = OpenEngine(tiny("qwen3-next").folder), random_ids(20)
    tiny("qwen3-next").assert_greedy(prompt, engine.generate(prompt, greedy(6), return_logprob=True))


def test_stacked_experts_whose_blocks_hold_both_gates_and_their_partners(tiny, tmp_path):
    """As transformers keeps them. The width of 20 ends inside the second block."""
    checkpoint, folder = tiny("qwen3-moe"), Path(shutil.copytree(tiny("qwen3-moe").folder, tmp_path / "stacked"))
    model = copy.deepcopy(checkpoint.model)
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            scales = 2.0 ** torch.randint(-10, -7, (len(stack), -(-stack.shape[1] // 16), -(-stack.shape[2] // 32)))
            spread = scales.repeat_interleave(16, 1).repeat_interleave(32, 2)[:, : stack.shape[1], : stack.shape[2]]
            tensors[name] = (stack.data * 2**9).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], stack.data = scales, tensors[name].float() * spread
    save_file(tensors, folder / "model.safetensors")
    rewrite_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 32]})
    prompt = random_ids(20)
    Oracle(model).assert_greedy(prompt, OpenEngine(folder).generate(prompt, greedy(6), return_logprob=True))


def test_each_of_several_schemes_is_planned_for_its_own_modules():
    wide = {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 8, "type": "float"}}
    for targets in (["Linear"], ["re:.*experts.*"]):
        narrow = {"targets": targets, "weights": {"num_bits": 4, "type": "float", "group_size": 16}}
        settings = {"quant_method": "compressed-tensors", "config_groups": {"first": wide, "second": narrow}}
        own = spec_of(FOLDER / "ct-nvfp4", json_model_override_args={"quantization_config": settings}).quantization
        names = f"{Q}.weight", "model.layers.0.mlp.experts.3.up_proj.weight"
        assert list(map(own.format_of, names)) == [Format("fp8"), Format("fp4", 16)]


def test_the_cache_takes_the_checkpoints_scales(tmp_path):
    """One layer's keys and values are too large for FP8 without them."""

    def drop(tensors):
        for key in [key for key in tensors if key.endswith(("k_scale", "v_scale"))]:
            del tensors[key]

    folders = FOLDER / "modelopt-fp8", changed(tmp_path, "modelopt-fp8", drop)
    scaled, unscaled = (errors(OpenEngine(folder, kv_cache_dtype="fp8"), "modelopt-fp8").mean() for folder in folders)
    assert 1e-3 < scaled < 0.4 * unscaled


@pytest.mark.parametrize("name", ["fp8-tensor", "ct-fp8-channel", "modelopt-nvfp4"])
def test_each_librarys_names_for_those_are_found(name):
    assert {plane for _, plane in contents_of(FOLDER / name)[1].cache_scales} == {"k", "v"}


def put(key, make):
    return lambda tensors: tensors.update({key: make(tensors.get(key))})


def leave_an_expert_alone(tensors):
    module = "model.layers.0.mlp.experts.1.up_proj"
    rows, columns = tensors[f"{module}.scales"].shape[1], len(tensors[f"{module}.g_idx"])
    for key in [key for key in tensors if key.startswith(module)]:
        del tensors[key]
    tensors[f"{module}.weight"] = torch.zeros(rows, columns)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", lambda tensors: tensors.pop(f"{Q}.qzeros"), f"lacks '{Q}.qzeros'"),
        ("awq", lambda tensors: tensors.pop(f"{Q}.qweight"), f"lacks '{Q}.weight'"),
        ("fp8-tensor", lambda tensors: tensors.pop(f"{Q}.weight_scale"), f"lacks '{Q}.weight_scale'"),
        ("ct-nvfp4", lambda tensors: tensors.pop(f"{Q}.weight_global_scale"), f"lacks '{Q}.weight_global_scale'"),
        ("modelopt-fp8", put(f"{Q}.pre_quant_scale", lambda _: torch.ones(128)), "no place for .*pre_quant_scale"),
        ("fp8-tensor", put("model.layers.7.self_attn.k_scale", lambda _: torch.ones(1)), r"no place for .*7.*k_scale"),
        ("fp8-tensor", put(f"{Q}.weight", lambda x: x.float()), "no place for .*q_proj.*_scale"),
        ("gptq", put(f"{Q}.bias", lambda x: x + 1), "no place for .*q_proj.bias"),
        ("gptq", put(f"{Q}.g_idx", lambda x: x.clamp(min=1)), "g_idx.* does not put"),
        ("gptq", put(f"{Q}.qzeros", lambda x: x[:, 1:]), "qzeros.* does not fit"),
        ("gptq", put(f"{Q}.qweight", lambda x: x[:12]), "qweight.* is no packing that plait knows"),
        ("ct-w8a8", put(f"{Q}.weight_scale", lambda x: x.expand(-1, 16)), "weight_scale.* implies groups of 8"),
        ("ct-w8a8", put(f"{Q}.weight_scale", lambda x: x[1:]), "weight_scale.* does not fit"),
        ("fp8-tensor", put(f"{Q}.weight", lambda x: x.to(torch.float8_e5m2)), "F8_E5M2.* is no packing"),
        ("fp8-tensor", put("model.layers.0.self_attn.k_scale", lambda x: x * 0), "k_scale of .* must be one positive"),
        ("gptq", put(f"{Q}.scales", lambda x: x / 0), "q_proj.scales gives no finite scales"),
        ("ct-nvfp4", put(f"{Q}.weight_global_scale", lambda x: x * 0), "weight_global_scale gives no finite scales"),
        ("ct-mxfp4", put(f"{Q}.weight_scale", lambda x: x | 255), "weight_scale gives no finite scales"),
        ("ct-mxfp4", put(f"{Q}.weight_scale", lambda x: x[0, 0]), "weight_scale.* for every 16 or 32 inputs"),
        ("awq", put(f"{Q}.scales", lambda x: x[0, 0]), "qzeros.* does not fit"),
        ("awq", put(f"{Q}.qweight", lambda x: x[0, 0]), "qweight.* does not fit"),
        ("fp8-tensor", put("model.layers.0.self_attn.k_scale", lambda x: torch.ones(0)), "no place for .*k_scale"),
        ("gptq", lambda tensors: tensors.pop(f"{Q}.g_idx"), f"lacks '{Q}.g_idx'"),
        ("ct-w4a16-asym-actorder", lambda tensors: tensors.pop(f"{Q}.weight_g_idx"), "lacks .*weight_g_idx"),
        ("ct-w4a16-asym", lambda tensors: tensors.pop(f"{Q}.weight_zero_point"), "lacks .*weight_zero_point"),
        ("gptq-moe", leave_an_expert_alone, r"experts\.1\.up_proj\.weight is quantized unlike"),
    ],
)
def test_a_tensor_that_is_missing_spare_or_misshapen_stops_the_launch_and_is_named(tmp_path, name, change, message):
    with pytest.raises(plait.ConfigError, match=message):
        OpenEngine(changed(tmp_path, name, change), kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes', which is not supported .plait reads fp8"),
        ("awq", {"version": "GEMV"}, "with version 'gemv', and plait reads gemm"),
        ("awq", {"quant_method": "fp8"}, "qweight.* is packed in a way that 'fp8' does not have"),
        ("fp8-block", {"weight_block_size": [-128, -128]}, "weight_block_size"),
        ("gptq", {"bits": 3}, "to 3 bits, and plait reads 4 or 8"),
        ("gptq", {"group_size": 24}, "in groups of 24"),
        ("gptq", {"checkpoint_format": "marlin"}, "with checkpoint_format 'marlin'"),
        ("ct-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored as sparse"),
        ("ct-w8a8", {"transform_config": {"config_groups": {"R1": {}}}}, "'transform_config'"),
    ],
)
def test_a_layout_that_plait_does_not_read_is_refused(tmp_path, name, settings, message):
    with pytest.raises(plait.ConfigError, match=message):
        OpenEngine(changed(tmp_path, name, **settings))
