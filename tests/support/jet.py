"""Jet-Nemotron written out token by token, since transformers lacks it. The authors' outputs vouch for it."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, pad, rms_norm, silu, softplus


class PlainJet(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = load_file(folder / "model.safetensors")

    def forward(self, batch, **options):
        table = self.tensors["model.embed_tokens.weight"]
        x = table[batch[0]]
        for layer, kind in enumerate(self.config["layer_types"]):
            name = f"model.layers.{layer}"
            u = self.norm(f"{name}.input_layernorm", x)
            x = x + (self.jet(f"{name}.self_attn", u) if kind == "jet" else self.attend(f"{name}.self_attn", u, kind))
            u = self.norm(f"{name}.post_attention_layernorm", x)
            gate, up = (self.project(f"{name}.mlp.{half}_proj", u) for half in ("gate", "up"))
            x = x + self.project(f"{name}.mlp.down_proj", silu(gate) * up)
        hidden = self.norm("model.norm", x)
        return SimpleNamespace(logits=linear(hidden, table)[None], hidden_states=[hidden[None]])

    def norm(self, name, x, eps=None):
        return rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], eps or self.config["rms_norm_eps"])

    def project(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def attend(self, name, u, kind):
        heads, positions = self.config["num_attention_heads"], torch.arange(len(u))
        dim = u.shape[1] // heads
        q, k, v = (self.project(f"{name}.{part}_proj", u).view(len(u), -1, dim) for part in "qkv")
        angles = positions[:, None, None] * self.config["rope_theta"] ** (-torch.arange(0, dim, 2) / dim)
        q, k = (torch.complex(*x.chunk(2, -1)) * (1j * angles).exp() for x in (q, k))
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        distance = positions[:, None] - positions
        window = self.config["efficient_attention_config"]["swa"]["window_size"] if kind == "swa" else len(u)
        scores = torch.einsum("qhd,khd->hqk", q, k.conj()).real / dim**0.5
        weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
        return self.project(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", weights, v).flatten(1))

    def jet(self, name, u):
        jet, generator = self.config["efficient_attention_config"]["jet"], f"{name}.dynamic_conv1d.kernel_generator"
        q, k, y, g, a, b = (self.project(f"{name}.{part}_proj", u) for part in "qkvgab")
        taps = self.project(f"{generator}.w2", silu(self.project(f"{generator}.w1", u)))
        history = pad(y, (0, 0, jet["conv_size"] - 1, 0)).unfold(0, jet["conv_size"], 1)
        v = silu((taps.view(history.shape) * history).sum(-1))
        q, k, v, g = (x.view(len(u), jet["num_heads"], -1) for x in (silu(q), silu(k), v, g))
        decays = (-self.tensors[f"{name}.A_log"].exp() * softplus(a + self.tensors[f"{name}.dt_bias"])).exp()
        read = delta_rule(q, k, v, decays, b.sigmoid(), torch.zeros(jet["num_heads"], v.shape[2], k.shape[2]))
        gated = self.norm(f"{name}.o_norm", read, float(jet["norm_eps"])) * silu(g)
        return self.project(f"{name}.o_proj", gated.flatten(1))


def delta_rule(q, k, v, decays, strengths, state):
    """Inputs are [tokens, heads, ...]. The state, [heads, value_dim, key_dim], is updated in place."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    columns, reads = (x[..., None] for x in (q, k, v, decays[..., None], strengths[..., None])), []
    for query, key, value, decay, strength in zip(*columns, strict=True):
        state *= decay
        state += strength * (value - state.bmm(key)) * key.mT
        reads.append(state.bmm(query))
    return torch.stack(reads)[..., 0] / q.shape[-1] ** 0.5
