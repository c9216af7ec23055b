"""The gptq-8bit and gptq-zero-borrow fixtures. Needs gptqmodel 7.7.0 with its dependencies."""

import tiny
import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.gptq import GPTQ
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module


def write(name, model, **how):
    config, plain = tiny.saved(model)
    recipe = QuantizeConfig(sym=False, desc_act=False, act_group_aware=False, offload_to_disk=False, **how)
    stored, dequantized = dict(plain), {}
    for module in tiny.projections(plain) + ["lm_head"] * recipe.lm_head:
        layer = tiny.linear(plain, module)
        solver, inputs = GPTQ(layer, recipe), torch.randn(1, 1024, layer.in_features)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(inputs, inputs)
        layer.weight.data, scales, zeros, g_idx, *_ = solver.quantize()
        assert recipe.bits == 8 or "o_proj" not in module or (zeros == 0).any()
        packed = TorchLinear(recipe.bits, recipe.group_size, False, False, layer.in_features, layer.out_features)
        packed.pack_original(layer, scales, zeros, g_idx)
        if how["format"] == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, recipe)
        del stored[f"{module}.weight"]
        stored |= {key: value.clone() for key, value in packed.state_dict(prefix=f"{module}.").items()}
        if how["format"] == "gptq":
            convert_gptq_v1_to_v2_format_module(packed, recipe.bits, torch.int32)
        packed.scales = packed.scales.float()
        dequantized[f"{module}.weight"] = weight = packed.dequantize_weight().T
        torch.testing.assert_close(weight, layer.weight.float(), atol=2e-3, rtol=2e-3)
    config["quantization_config"] = recipe.to_dict()
    by = "gptqmodel 7.7.0: GPTQ.quantize on random inputs rounded, TorchLinear.pack_original packed, "
    by += "its converters went to v1 and back, " * (how["format"] == "gptq")
    by += "dequantize_weight dequantized, QuantizeConfig wrote the config"
    tiny.finish(name, config, stored, plain, dequantized, by)


def eight_bits(name):
    model = tiny.random_model("Llama", torch.float16, num_hidden_layers=1)
    write(name, model, bits=8, group_size=64, format="gptq_v2", lm_head=True)


def borrow(name):
    """Groups with no negative weight have a zero point of 0, and v1 subtracts its ones from the whole word."""
    model = tiny.random_model("Llama", torch.float16, num_hidden_layers=1)
    model.model.layers[0].self_attn.o_proj.weight[::5, 32:64].abs_()
    write(name, model, bits=4, group_size=32, format="gptq")


tiny.run({"gptq-8bit": eight_bits, "gptq-zero-borrow": borrow})
