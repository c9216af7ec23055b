"""Experts are read one by one, as most are published, and stacked, as transformers 5 holds them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait import ConfigError
from tests.support.checkpoints import greedy, random_ids
from tests.support.cores import OpenEngine


def rewritten(checkpoint, folder, change):
    path = shutil.copytree(checkpoint.folder, folder / "copy") / "model.safetensors"
    save_file({name: x.contiguous() for name, x in change(load_file(path)).items()}, path)
    return path.parent


def check(checkpoint, folder):
    prompt, engine = random_ids(40), OpenEngine(folder, device="cpu")
    checkpoint.assert_greedy(prompt, engine.generate(prompt, greedy(3), return_logprob=True))


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "qwen3-next", "glm4-moe", "deepseek-v3", "longcat"])
def test_the_fused_layout(tiny, name, tmp_path):
    checkpoint = tiny(name)
    checkpoint.model.save_pretrained(tmp_path, save_original_format=False)
    published, fused = (load_file(folder / "model.safetensors") for folder in (checkpoint.folder, tmp_path))
    assert any(".experts.0." in key for key in published) and any(key.endswith(".gate_up_proj") for key in fused)
    check(checkpoint, tmp_path)


def test_fused_weights_for_the_identity_experts_are_left_out(tiny, tmp_path):
    checkpoint = tiny("longcat")
    state, config = checkpoint.model.state_dict(), checkpoint.model.config
    choices = config.n_routed_experts + config.zero_expert_num  # some releases of transformers hold them all already
    more = {name: torch.cat([x, x])[:choices] for name, x in state.items() if name.endswith("gate_up_proj")}
    check(checkpoint, rewritten(checkpoint, tmp_path, lambda _: state | more))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:-1], r"lacks 'model.layers.0.mlp.experts.4.down_proj.weight'"),
        (lambda x: x[:0], r"lacks 'model.layers.0.mlp.experts.0.down_proj.weight'"),
        (lambda x: torch.cat([x, x]), r"no place for .*experts.5.down_proj"),
        (lambda x: x[:, 1:], r"experts.0.down_proj.weight is \(72, 71\)"),
        (lambda x: x[0], r"lacks .*experts.0.down_proj"),
        (lambda x: x.to(torch.uint8), "is quantized as U8"),
    ],
)
def test_a_wrong_stack_is_refused(tiny, tmp_path, change, message):
    name = "model.layers.0.mlp.experts.down_proj"
    with pytest.raises(ConfigError, match=message):
        OpenEngine(rewritten(tiny("gpt-oss"), tmp_path, lambda tensors: tensors | {name: change(tensors[name])}))


def test_both_layouts_at_once_are_refused(tiny, tmp_path):
    checkpoint = tiny("mixtral")
    with pytest.raises(ConfigError, match="are the same weight"):
        OpenEngine(rewritten(checkpoint, tmp_path, lambda tensors: tensors | checkpoint.model.state_dict()))
