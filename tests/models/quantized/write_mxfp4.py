"""The mxfp4 fixture. Needs torchao 0.18.0, since the packer behind transformers' own MXFP4 export needs a GPU."""

import tiny
import torch
import transformers
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

ALONE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def write(name):
    shape = {"hidden_size": 96, "intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2}
    shape |= {"head_dim": 16, "sliding_window": 24, "max_position_embeddings": 1024}
    config, plain = tiny.saved(tiny.random_model("GptOss", **shape))
    stored, dequantized = dict(plain), {}
    for key in (key for key in plain if key.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        scales, codes = to_mx(stored.pop(key).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        stored[f"{key}_blocks"] = blocks = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        stored[f"{key}_scales"] = exponents = scales.view(torch.uint8).reshape(blocks.shape[:-1])
        dequantized[key] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
        assert torch.equal(dequantized[key].mT, to_dtype(codes, scales, torch.float4_e2m1fn_x2, 32, torch.float32))
    config["quantization_config"] = {"modules_to_not_convert": ALONE, "quant_method": "mxfp4"}
    by = f"torchao 0.18.0's to_mx packed; transformers {transformers.__version__}'s convert_moe_packed_tensors "
    by += "dequantized, and torchao's to_dtype agrees; tensor names and quantization_config by hand, in gpt-oss's form"
    tiny.finish(name, config, stored, plain, dequantized, by)


tiny.run({"mxfp4": write})
