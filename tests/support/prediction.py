"""Multi-token prediction layers for the tiny checkpoints, and their plain, uncached computation.

The names and the wiring are those that SGLang 1.0.1 and vLLM 0.35 load: the embedding comes first in the join, and
every hidden state is taken after a final norm.
"""

import shutil
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import unsettled

PREDICTING = ["deepseek-v3", "glm4-moe", "qwen3-next", "qwen3.5", "qwen3.5-moe-multimodal"]
_DEEPSEEK = {"token": "model.layers.2.enorm", "hidden": "model.layers.2.hnorm", "join": "model.layers.2.eh_proj"}
_DEEPSEEK |= {"layers.0": "model.layers.2", "norm": "model.layers.2.shared_head.norm"}
_QWEN = {"token": "mtp.pre_fc_norm_embedding", "hidden": "mtp.pre_fc_norm_hidden", "join": "mtp.fc"}
_QWEN |= {"layers.0": "mtp.layers.0", "norm": "mtp.norm"}


class PlainPrediction:
    """The layer and its last norm are a transformers model of one layer."""

    def __init__(self, checkpoint, name):
        torch.manual_seed(3)
        self.target = getattr(checkpoint.model.model, "language_model", checkpoint.model.model)
        self.head, config = checkpoint.model.lm_head, deepcopy(self.target.config)
        config.num_hidden_layers, config.first_k_dense_replace, config.layer_types = 1, 0, ["full_attention"]
        body = self.body = type(self.target)(config).eval()
        body.token, body.hidden, body.join = deepcopy(body.norm), deepcopy(body.norm), torch.nn.Linear(144, 72, False)
        names, own = _QWEN if "qwen" in name else _DEEPSEEK, unsettled(body).state_dict()
        tensors = {
            names[part] + key.removeprefix(part): own[key] for key in own for part in names if key.startswith(part)
        }
        if names is _DEEPSEEK:
            tensors["model.layers.2.embed_tokens.weight"] = self.target.embed_tokens.weight.detach().clone()
            tensors["model.layers.2.shared_head.head.weight"] = self.head.weight.detach().clone()
        self._known = {}
        self.folder = checkpoint.folder.with_name(f"{checkpoint.folder.name}-predicting")
        if not self.folder.exists():
            path = shutil.copytree(checkpoint.folder, self.folder) / "model.safetensors"
            save_file(load_file(path) | tensors, path)

    @torch.no_grad()
    def logits(self, known, path, resumed=0):
        """After the drafts of `path`. The hidden states before position 0, and before a cache hit's end, are zero."""
        return self.head(self._states(tuple(known), path, resumed)[0, -1])

    def _states(self, known, path, resumed):
        """The hidden state before each token, and the layer's own after the last."""
        if (key := (known, path, resumed)) not in self._known:
            if path:
                before = self._states(known, path[:-1], resumed)
            else:
                states = self.target(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state
                before = torch.cat([torch.zeros(1, 1, 72), states], dim=1)
                before[:, resumed] = 0
            body, embedded = self.body, self.target.embed_tokens(torch.tensor([[*known, *path]]))
            joined = body.join(torch.cat([body.token(embedded), body.hidden(before)], dim=-1))
            own = body(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            self._known[key] = torch.cat([before, own], dim=1)
        return self._known[key]
