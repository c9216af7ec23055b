"""The modelopt-* fixtures. Needs nvidia-modelopt 0.49.0 with its dependencies, accelerate and requests."""

import copy
import shutil
import tempfile
from functools import partial
from pathlib import Path

import modelopt.torch.quantization as mtq
import tiny
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor


def unpacked(stored, key, shape):
    weight, scale = stored[key], stored[f"{key}_scale"]
    if weight.dtype == torch.uint8:
        how = {"scale": scale, "double_scale": stored[f"{key}_scale_2"], "block_sizes": {-1: 16}}
        return "NVFP4QTensor", NVFP4QTensor(shape, torch.float32, weight).dequantize(**how)
    if scale.dtype == torch.uint8:
        return "MXFP8QTensor", MXFP8QTensor(shape, torch.float32, weight).dequantize(scale=scale)
    if scale.ndim > 1:
        how = {"scale": scale.reshape(len(scale), -1), "block_sizes": {-1: 128, -2: 128}}
        return "FP8QTensor", FP8QTensor(shape, torch.float32, weight).dequantize(**how)
    return "from_quantized_weight", from_quantized_weight(weight, scale.reshape(-1, 1), "fp8", torch.float32)


def write(name, family, preset, shape=None, cache=False, alone=()):
    model = tiny.random_model(family, **shape or {})
    if cache and family == "Llama":  # keys and values that overflow FP8 unless their scales are used
        attention = model.model.layers[1].self_attn
        for part, factor in {"q": 1 / 256, "k": 256, "v": 512, "o": 1 / 512}.items():
            attention.get_parameter(f"{part}_proj.weight").mul_(factor)
    _, plain = tiny.saved(model)
    recipe = copy.deepcopy(getattr(mtq, preset))
    recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"] if cache else []
    recipe["quant_cfg"] += [{"quantizer_name": pattern, "enable": False} for pattern in alone]
    mtq.quantize(model, recipe, lambda model: model(tiny.calibration()))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, torch.bfloat16, export_dir=folder)
        config, stored = tiny.read(Path(folder))
        dequantized = {}
        for key in (key for key in plain if f"{key}_scale" in stored):
            reader, dequantized[key] = unpacked(stored, key, plain[key].shape)
        by = f"nvidia-modelopt 0.49.0: quantize with {preset}{' and FP8_KV_CFG' * cache} calibrated, "
        by += f"export_hf_checkpoint packed and wrote both configs, {reader} dequantized"
        tiny.finish(name, config, stored, plain, dequantized, by)
        shutil.copy(Path(folder, "hf_quant_config.json"), tiny.HERE / name)


ONE = {"num_hidden_layers": 1}
FIXTURES = {
    "modelopt-fp8": {"family": "Llama", "preset": "FP8_DEFAULT_CFG", "cache": True},
    "modelopt-nvfp4": {"family": "Qwen3Moe", "preset": "NVFP4_DEFAULT_CFG", "shape": tiny.EXPERTS, "cache": True}
    | {"alone": ["*layers.0.self_attn.*_proj*"]},
    "modelopt-fp8-channel": {"family": "Llama", "preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG", "shape": ONE},
    "modelopt-fp8-block": {"family": "Llama", "preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}
    | {"shape": ONE | {"intermediate_size": 256, "head_dim": 64}},
    "modelopt-mxfp8": {"family": "Llama", "preset": "MXFP8_DEFAULT_CFG", "shape": ONE},
}
tiny.run({name: partial(write, **how) for name, how in FIXTURES.items()})
