"""The ct-* fixtures. Needs compressed-tensors 0.21.0 and loguru, but 0.13.0 for ct-w4a16-asym-actorder, whose
weight_g_idx the newer one has dropped. The ranges that llmcompressor's observers would find are measured here."""

import tempfile
from functools import partial
from pathlib import Path

import compressed_tensors
import tiny
import torch
from compressed_tensors import compressors, quantization
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
OLD = compressed_tensors.__version__ == "0.13.0"


def input_and_cache_ranges(model):
    """The greatest magnitude in each linear module's input, and in each layer's keys and values."""
    ranges = {}

    def note(key, _, inputs):
        ranges[key] = inputs[0].abs().amax().reshape(1)

    layers = [(key, m) for key, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(partial(note, key)) for key, m in layers]
    for index, layer in enumerate(model(tiny.calibration(), use_cache=True).past_key_values.layers):
        note(f"model.layers.{index}.self_attn.k", None, [layer.keys])
        note(f"model.layers.{index}.self_attn.v", None, [layer.values])
    for hook in hooks:
        hook.remove()
    return ranges


def split_experts(model, plain):
    """The library quantizes linear modules, so llmcompressor too gives each expert its own."""
    for key in [key for key, _ in model.named_modules() if key.endswith(".experts")]:
        parts = ("gate_proj", "up_proj", "down_proj")
        experts = [{part: tiny.linear(plain, f"{key}.{index}.{part}") for part in parts} for index in range(4)]
        model.set_submodule(key, torch.nn.ModuleList(map(torch.nn.ModuleDict, experts)))


def observe(layer, args):
    weight, more = layer.weight.data, {}
    if hasattr(layer, "weight_g_idx"):
        layer.weight_g_idx.copy_(torch.randperm(layer.in_features) // args.group_size)
        weight = weight[:, layer.weight_g_idx.argsort()]
    if hasattr(layer, "weight_global_scale"):
        more["global_scale"] = layer.weight_global_scale.copy_(generate_gparam(weight.amin(), weight.amax()))
    rows, columns = args.block_structure or (1, args.group_size or layer.in_features)
    weight = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    tiles = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, **more)
    layer.weight_scale.copy_(scale)
    if not args.symmetric:
        layer.weight_zero_point.copy_(zero)


def unpacked(parts, scheme, form):
    """In float32, where the library would round to the model's type."""
    codec = compressors.BaseCompressor.get_value_from_registry(form)
    if "fp4" in form:
        packed = parts["weight_packed"]
        values = compressors.unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], dtype=torch.float32)
        scale = codec._decompress_scale(parts["weight_scale"], torch.float32)
        return dequantize(values, scale, args=scheme.weights, global_scale=parts.get("weight_global_scale"))
    if "mxfp8" in form:  # bfloat16 holds an 8-bit float times a power of two exactly
        return codec.decompress(parts, scheme)["weight"].float()
    parts = parts | {"weight_scale": parts["weight_scale"].float()}
    return codec().decompress_weight(parts, scheme.weights) if OLD else codec.decompress(parts, scheme)["weight"]


def write(name, family, preset, shape=None, weights=None, ignore=(), cache=None):
    if ("actorder" in name) != OLD:
        print(f"{name} needs the other version")
        return
    model = tiny.random_model(family, **shape or {})
    config, plain = tiny.saved(model)
    ranges = input_and_cache_ranges(model)
    split_experts(model, plain)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | (weights or {}))
    recipe = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head", *ignore], "kv_cache_scheme": cache}
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(**recipe))
    layers = {key: m for key, m in model.named_modules() if hasattr(m, "weight_scale")}
    for key, layer in layers.items():
        observe(layer, scheme.weights)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.copy_(generate_gparam(-ranges[key], ranges[key]))
    for key, parameter in model.named_parameters():
        if key.endswith((".k_scale", ".v_scale")):
            top = ranges[key.removesuffix("_scale")]
            parameter.copy_(calculate_qparams(-top, top, quantization.QuantizationArgs(**cache))[0])
    how = {"quantization_format": "pack-quantized"} if OLD else {}
    compressor = compressors.ModelCompressor.from_pretrained_model(model, **how)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_original_format=False)
        compressor.update_config(folder)
        config, stored = tiny.read(Path(folder))
    dequantized = {}
    for module in layers:
        parts = {key.removeprefix(f"{module}."): stored[key] for key in stored if key.startswith(f"{module}.")}
        dequantized[f"{module}.weight"] = unpacked(parts, scheme, config["quantization_config"]["format"])
    by = f"compressed-tensors {compressed_tensors.__version__}: preset {preset}, calculate_qparams on min-max ranges"
    by += " in a random column order" * OLD + ", ModelCompressor packed and wrote the config, "
    by += "unpack_fp4_from_uint8 and dequantize" if "FP4" in preset else "the format's compressor"
    tiny.finish(name, config, stored, plain, dequantized, f"{by} dequantized")


LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "head_dim": 16, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "intermediate_size": 128}
ONE = {"num_hidden_layers": 1}
FIXTURES = {
    "ct-fp8-channel": {"family": "Llama", "preset": "FP8_DYNAMIC", "cache": CACHE},
    "ct-fp8-block": {"family": "Qwen3", "preset": "FP8_BLOCK", "shape": ONE | {"hidden_size": 256}},
    "ct-w8a8": {"family": "Qwen2", "preset": "W8A8"},
    "ct-w4a16": {"family": "DeepseekV3", "preset": "W4A16", "shape": LATENT, "weights": {"group_size": 32}}
    | {"ignore": ["re:.*self_attn.*", "re:.*shared_experts.*"]},
    "ct-w4a16-asym": {"family": "Qwen3Moe", "preset": "W4A16_ASYM", "shape": tiny.EXPERTS}
    | {"weights": {"group_size": 32}},
    "ct-w4a16-asym-actorder": {"family": "Llama", "preset": "W4A16_ASYM"}
    | {"weights": {"group_size": 32, "actorder": "group"}},
    "ct-w8a16": {"family": "Llama", "preset": "W8A16", "shape": ONE | {"intermediate_size": 256}},
    "ct-nvfp4": {"family": "Llama", "preset": "NVFP4"},
    "ct-mxfp4": {"family": "Llama", "preset": "MXFP4A16"},
    "ct-mxfp8": {"family": "Llama", "preset": "MXFP8", "shape": ONE},
}
tiny.run({name: partial(write, **how) for name, how in FIXTURES.items()})
