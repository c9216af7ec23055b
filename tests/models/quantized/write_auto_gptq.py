"""The 4-bit gptq* fixtures. Needs auto-gptq 0.7.1."""

import sys
from importlib.util import find_spec, module_from_spec

import tiny
import torch

# The package's front door imports peft and parts of transformers that are gone.
sys.modules["auto_gptq"] = module_from_spec(find_spec("auto_gptq"))
sys.modules["auto_gptq.nn_modules"] = module_from_spec(find_spec("auto_gptq.nn_modules"))
torch.cuda.synchronize = lambda: None  # its solver calls this even on the CPU


def write(name, model, group, sym, desc_act):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    config, plain = tiny.saved(model)
    stored, dequantized, seen = dict(plain), {}, {}
    for module in tiny.projections(plain):
        layer = tiny.linear(plain, module)
        solver, width = GPTQ(layer), layer.in_features
        solver.quantizer.configure(4, perchannel=True, sym=sym)
        inputs = torch.randn(1024, width) * tiny.spread(width)  # so each module has its own order
        if ".experts." in module:  # but for an expert's gate and up, which always see the same inputs
            inputs = seen.setdefault(module.replace("up_proj", "gate_proj"), inputs)
        solver.add_batch(inputs, None)
        scales, zeros, g_idx = solver.fasterquant(group_size=group, actorder=desc_act)
        packed = QuantLinear(4, group, width, layer.out_features, bias=True)  # as it does for every module
        packed.pack(layer, scales, zeros, g_idx)
        del stored[f"{module}.weight"]
        stored |= packed.state_dict(prefix=f"{module}.")
        packed.scales, packed.bias = packed.scales.float(), None
        dequantized[f"{module}.weight"] = weight = packed(torch.eye(width)).T
        torch.testing.assert_close(weight, layer.weight.float(), atol=2e-3, rtol=2e-3)
    recipe = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": desc_act, "sym": sym}
    recipe |= {"damp_percent": 0.01, "static_groups": False, "true_sequential": True, "is_marlin_format": False}
    config["quantization_config"] = recipe | {"model_name_or_path": None, "model_file_base_name": "model"}
    by = "auto-gptq 0.7.1: GPTQ.fasterquant on random inputs rounded, qlinear_cuda.QuantLinear.pack packed, its CPU "
    by += "forward of an identity dequantized; quantization_config by hand, with the keys of BaseQuantizeConfig.to_dict"
    tiny.finish(name, config, stored, plain, dequantized, by)


def dense(name):
    write(name, tiny.random_model("Llama", torch.float16), 32, sym=False, desc_act=True)


def mixture(name):
    write(name, tiny.random_model("Qwen3Moe", torch.float16, **tiny.EXPERTS), 32, sym=True, desc_act=True)


def in_order(name):
    model = tiny.random_model("Qwen2", torch.float16, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    write(name, model, 128, sym=True, desc_act=False)


tiny.run({"gptq": dense, "gptq-moe": mixture, "gptq-sym-128": in_order})
