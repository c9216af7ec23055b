"""The awq* fixtures. Needs autoawq 0.2.9 and accelerate."""

import sys
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import tiny
import torch

# The package's front door imports model classes that transformers no longer has, and data sets for calibration.
sys.modules["awq"] = module_from_spec(find_spec("awq"))
sys.modules["awq.models"] = module_from_spec(find_spec("awq.models"))
sys.modules["awq.utils.calib_data"] = sys.modules["awq.quantize.scale"] = MagicMock()


def write(name, model, group, alone=None):
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    config, plain = tiny.saved(model)
    stored, dequantized = dict(plain), {}
    recipe = SimpleNamespace(group_size=group, w_bit=4, zero_point=True)
    for module in tiny.projections(plain):
        layer = tiny.linear(plain, module)
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(recipe, layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        del stored[f"{module}.weight"]
        stored |= packed.state_dict(prefix=f"{module}.")
        weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
        torch.testing.assert_close(weight.half(), layer.weight.data)
        dequantized[f"{module}.weight"] = weight
    config["quantization_config"] = AwqConfig(q_group_size=group, modules_to_not_convert=alone).to_transformers_dict()
    by = "autoawq 0.2.9: pseudo_quantize_tensor rounded (no search for scales), WQLinear_GEMM.from_linear packed, "
    by += "dequantize_gemm dequantized, AwqConfig wrote the config"
    tiny.finish(name, config, stored, plain, dequantized, by)


def dense(name):
    write(name, tiny.random_model("Qwen2", torch.float16, intermediate_size=256), 64)


def mixture(name):  # "gate" is autoawq's own choice for Mixtral
    model = tiny.random_model("Mixtral", torch.float16, intermediate_size=64, num_local_experts=4)
    write(name, model, 32, ["gate"])


tiny.run({"awq": dense, "awq-moe": mixture})
