"""What the write_*.py scripts share: a random model to quantize, and the oracle for the result.

Needs transformers 5.27. Each script is run by hand, with its library on PYTHONPATH, and takes the names of the
fixtures to write (all of its own by default).
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
SHAPE = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 32}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
SHAPE |= {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
GAINS = {"q_proj": 1.3, "k_proj": 0.8, "v_proj": 0.55, "gate_proj": 1.2, "up_proj": 0.7}


def run(writers):
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name in sys.argv[1:] or writers:
        torch.manual_seed(zlib.crc32(name.encode()))
        writers[name](name)


def spread(length, step=1):
    """Factors about one, each held for `step` places."""
    return torch.empty(-(-length // step)).uniform_(-0.4, 0.4).exp().repeat_interleave(step)[:length]


def random_model(family, dtype=torch.bfloat16, **changes):
    kind = getattr(transformers, f"{family}ForCausalLM")
    config = kind.config_class(**SHAPE | changes, architectures=[kind.__name__])
    model = kind(config)
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.uniform_(-5, 0)
        elif key.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.05)
        elif tensor.ndim == 1 or key.endswith("_bias"):
            tensor += 0.2 * torch.randn_like(tensor)
        elif key.endswith(("embed_tokens.weight", "conv1d.weight")):
            tensor.normal_(0, 0.4)
        else:
            tensor.normal_(0, 0.07 * GAINS.get(key.split(".")[-2], 1))
            for matrix in tensor.view(-1, *tensor.shape[-2:]):
                rows, columns = matrix.shape
                matrix *= (spread(rows) * spread(rows, 64))[:, None] * spread(columns) * spread(columns, 32)
    config.dtype = dtype
    return model.to(dtype).eval()


def saved(model):
    """The config and the tensors as a checkpoint has them, where experts are stored one by one."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return read(Path(folder))


def read(folder):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors


def projections(tensors):
    """The modules that are usually quantized: not the routers, the embeddings or the head."""
    ends = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")
    return [key.removesuffix(".weight") for key in tensors if key.endswith(ends)]


def linear(tensors, module):
    weight, bias = tensors[f"{module}.weight"], tensors.get(f"{module}.bias")
    layer = torch.nn.Linear(*weight.shape[::-1], bias=bias is not None)
    layer.weight.data = weight.clone()
    if bias is not None:
        layer.bias.data = bias.clone()
    return layer


def calibration():
    return torch.randint(SHAPE["vocab_size"], (4, 128))


def dump(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def finish(name, config, stored, plain, dequantized, written_by):
    """Writes `stored`, and what transformers makes of `plain` with the weights of `dequantized` in their places."""
    for key, weight in dequantized.items():
        error = (weight - plain[key].float()).norm() / plain[key].float().norm()
        assert weight.dtype == torch.float32 and 0 < error < 0.3, (key, weight.dtype, error)
    for key in plain.keys() - dequantized.keys():
        assert torch.equal(stored[key], plain[key]), key
    with tempfile.TemporaryDirectory() as folder:
        dump(Path(folder, "config.json"), {key: config[key] for key in config if key != "quantization_config"})
        dense = {key: value.float().contiguous() for key, value in (plain | dequantized).items()}
        save_file(dense, Path(folder, "model.safetensors"), {"format": "pt"})
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        ids = torch.randint(SHAPE["vocab_size"], (48,))
        logprobs = model(ids[None], use_cache=False).logits[0].log_softmax(-1)[range(47), ids[1:]]
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    dump(folder / "config.json", config)
    tensors = {key: value.contiguous().clone() for key, value in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    expected = {"written_by": written_by, "ids": ids.tolist(), "logprobs": [round(x, 5) for x in logprobs.tolist()]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
