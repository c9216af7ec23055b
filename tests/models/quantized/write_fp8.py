"""The fp8-* fixtures. Needs transformers 5.27 and, for fp8-tensor, neuralmagic's AutoFP8 at commit 505a7ed."""

from types import SimpleNamespace

import tiny
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def blocks(name, model, alone=()):
    config, plain = tiny.saved(model)
    owner = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    stored, dequantized = dict(plain), {}
    matrices = [key for key in plain if "proj" in key and plain[key].ndim == 2]
    for key in (key for key in matrices if not any(f"{module}.weight" == key for module in alone)):
        rows, columns = plain[key].shape
        padded = torch.nn.functional.pad(plain[key], (0, -columns % 128, 0, -rows % 128))  # it takes whole blocks only
        parts = Fp8Quantize(owner).convert({key: padded})
        stored |= parts | {key: parts[key][:rows, :columns]}
        whole = Fp8Dequantize(owner)._dequantize_one(parts[key], parts[f"{key}_scale_inv"], torch.float32)
        dequantized[key] = whole[:rows, :columns]
    config["quantization_config"] = BLOCKS | ({"modules_to_not_convert": list(alone)} if alone else {})
    by = f"transformers {transformers.__version__}: Fp8Quantize packed and Fp8Dequantize dequantized each matrix, "
    by += "padded with zeros to whole blocks and cropped after; quantization_config by hand, in DeepSeek-V3's form"
    tiny.finish(name, config, stored, plain, dequantized, by)


def latent(name):
    shape = {"hidden_size": 160, "intermediate_size": 160, "num_key_value_heads": 4, "head_dim": 16}
    shape |= {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 16}
    shape |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
    shape |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5}
    blocks(name, tiny.random_model("DeepseekV3", **shape))


def hybrid(name):
    shape = tiny.EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
    shape |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    model = tiny.random_model("Qwen3Next", **shape)
    ends = ("lm_head", "conv1d", "in_proj_ba", "mlp.gate", "shared_expert_gate")
    blocks(name, model, [module for module, _ in model.named_modules() if module.endswith(ends)])


def per_tensor(name):
    from auto_fp8 import AutoFP8ForCausalLM, BaseQuantizeConfig
    from auto_fp8.quantize import FP8StaticLinear, fp8_gemm

    model = tiny.random_model("Llama")
    config, plain = tiny.saved(model)
    recipe = BaseQuantizeConfig(kv_cache_quant_targets=("k_proj", "v_proj"))
    AutoFP8ForCausalLM(model, recipe).quantize(tiny.calibration())
    dequantized = {
        f"{key}.weight": fp8_gemm(torch.eye(m.weight.shape[1]), 1, m.weight, m.weight_scale, None, torch.float32).T
        for key, m in model.named_modules()
        if isinstance(m, FP8StaticLinear)
    }
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
    config["quantization_config"]["ignored_layers"] = recipe.ignored_layers
    by = "AutoFP8 505a7ed: AutoFP8ForCausalLM.quantize packed and calibrated, fp8_gemm of an identity dequantized; "
    by += "quantization_config by hand, with the keys of its save_quantized_model (which needs a tokenizer)"
    tiny.finish(name, config, model.state_dict(), plain, dequantized, by)


tiny.run({"fp8-block": latent, "fp8-block-hybrid": hybrid, "fp8-tensor": per_tensor})
