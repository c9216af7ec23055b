"""Drafters for the tiny checkpoints, and requests whose drafts are often accepted."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import greedy

LOOKUP = {"speculative_algorithm": "NGRAM"}
NEXTN = {"speculative_algorithm": "NEXTN"}
CHAIN = {"speculative_num_steps": 4}
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 8}
ASSISTANTS = {  # by target
    "gemma4": {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 15},
    "gemma4-k-is-v": {"tie_word_embeddings": False},
    "gemma4-unified": {},
}


def narrowed(tokens, **more):
    """Only three tokens are ever chosen, so that any drafter is often right and often wrong."""
    return greedy(tokens, logit_bias={5: 30, 6: 30, 7: 30}, **more)


def noise(tokens, **more):
    """So hot that the seed alone picks the tokens: they are the same after any prompt, and from any model."""
    return greedy(tokens, temperature=1e6, seed=1, **more)


def blurred(checkpoint):
    """The same model with some noise in its weights."""
    folder = checkpoint.folder.with_name(f"{checkpoint.folder.name}-blurred")
    if not folder.exists():
        shutil.copytree(checkpoint.folder, folder)
        torch.manual_seed(1)
        for path in folder.glob("*.safetensors"):
            save_file({name: x * (1 + 0.05 * torch.randn_like(x)) for name, x in load_file(path).items()}, path)
    return folder


def assistant(checkpoint, name):
    """Its folder, and transformers' model."""
    target = checkpoint.model.config.get_text_config().to_dict()
    text = {**target, "hidden_size": 40, "intermediate_size": 56, "num_attention_heads": 4}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text |= {"num_kv_shared_layers": 4, "final_logit_softcapping": None}
    text |= {"enable_moe_block": False} if "enable_moe_block" in text else {}
    text["tie_word_embeddings"] = (head := ASSISTANTS.get(name, {})).get("tie_word_embeddings", True)
    kind = getattr(transformers, f"Gemma4{'Unified' if 'unified' in name else ''}AssistantForCausalLM")
    torch.manual_seed(2)
    model = kind(kind.config_class(text_config=text, backbone_hidden_size=target["hidden_size"], **head))
    for key, tensor in model.state_dict().items():
        if key.endswith("token_ordering"):
            tensor.copy_(torch.randperm(len(tensor)))
        elif tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(0, 0.15)
    folder = checkpoint.folder.with_name(f"{checkpoint.folder.name}-assistant")
    model.save_pretrained(folder)
    return folder, model.eval()


def rewrite_config(folder, text_config=None, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    if text_config:
        config["text_config"] |= text_config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def drafted_by(folder, shape=CHAIN):
    return {"speculative_draft_model_path": folder, **shape}


def watch_drafts(engine):
    """A list that gains, for each verify row, its known tokens and the path of tokens to each of its drafts."""
    seen, drafter, table = [], engine.runner.drafter, engine.runner.tables.table
    propose = drafter.propose

    def watched(plan):
        propose(plan)
        for row, count in zip(plan.rows[: plan.decodes], plan.counts, strict=False):
            length, paths = int(table.lengths[row]), [()]
            tokens = table.tokens[row, : length + count - 1].tolist()
            for token, parent in zip(tokens[length:], table.parents[row, 1:].tolist(), strict=False):
                paths.append((*paths[parent], token))
            seen.append((tokens[:length], paths[1:]))

    drafter.propose = watched
    return seen
