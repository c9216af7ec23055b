"""Tiny random checkpoints, with transformers as their oracle."""

import json
import random
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.jet import PlainJet
from tests.support.ngrams import with_ngrams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCES = Path(__file__).parents[1] / "models" / "reference"
VOCABULARY = 300
BOS, EOS, TURN = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
    "{% if message.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "initializer_range": 0.15,
}
_ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 128, "rope_theta": 5000.0}
_GEMMA = {"head_dim": 16, "sliding_window": 24, "query_pre_attn_scalar": 11}
_GEMMA3 = {**_GEMMA, "num_hidden_layers": 3, "sliding_window_pattern": 2}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24, "final_logit_softcapping": 4.0}
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_K_IS_V = {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN3_5 = {"head_dim": 32, "num_hidden_layers": 3, "full_attention_interval": 2}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_QWEN3_NEXT = {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 20}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
_LATENT |= {"num_key_value_heads": 6}
_DEEPSEEK = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "first_k_dense_replace": 1}
_DEEPSEEK |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_YARN = {"rope_parameters": {"rope_type": "yarn", **_ORIGINAL, "mscale": 1.0, "mscale_all_dim": 0.7}}
_LONGCAT = {**_LATENT, "head_dim": 8, "ffn_hidden_size": 40, "expert_ffn_hidden_size": 20, "num_hidden_layers": 4}
_LONGCAT |= {"n_routed_experts": 6, "zero_expert_num": 3, "moe_topk": 3, "initializer_range": 0.08}
_LONGROPE = {"pad_token_id": None, "original_max_position_embeddings": 1024, "max_position_embeddings": 4096}
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_TOWER = {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2}
VARIANTS = {
    "llama": ("Llama", {}),
    "llama-biased": ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3": (
        "Llama",
        {
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
            "tie_word_embeddings": True,
        },
    ),
    "llama-yarn": ("Llama", {"rope_parameters": {"rope_type": "yarn", **_ORIGINAL}}),
    "llama-linear": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "mistral": ("Mistral", {"sliding_window": 40}),
    "qwen2": ("Qwen2", {}),
    "qwen2-mixed": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "num_hidden_layers": 3},
    ),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "phi3": ("Phi3", {"pad_token_id": None, "sliding_window": 40, "partial_rotary_factor": 0.7}),
    "phi3-longrope": ("Phi3", _LONGROPE),
    "olmo2": ("Olmo2", {"pad_token_id": None, "attention_bias": True}),
    "gemma2": ("Gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("Gemma3", {**_GEMMA3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3-multimodal": ("Gemma3", _GEMMA3),
    "gemma4": (
        "Gemma4",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 12,
            "vocab_size_per_layer_input": VOCABULARY,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4-k-is-v": ("Gemma4", {**_K_IS_V, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 1}),
    "gemma4-multimodal": ("Gemma4", {**_K_IS_V, "hidden_size_per_layer_input": 0}),
    "gemma4-unified": ("Gemma4Unified", _K_IS_V),
    "qwen3.5": ("Qwen3_5", _QWEN3_5),
    "qwen3.5-multimodal": ("Qwen3_5", {**_QWEN3_5, "linear_conv_kernel_dim": 3}),
    "jet-nemotron": ("JetNemotron", {}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "intermediate_size": 24}),
    "qwen3-moe": ("Qwen3Moe", {**_EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "qwen3-next": ("Qwen3Next", {**_QWEN3_NEXT, "shared_expert_intermediate_size": 34}),
    "qwen3.5-moe-multimodal": ("Qwen3_5Moe", _QWEN3_NEXT),
    "gemma4-moe": (
        "Gemma4",
        {**_K_IS_V, **_EXPERTS, "hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    ),
    "gpt-oss": (
        "GptOss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 24, "swiglu_limit": 1.5}
        | {"intermediate_size": 72},  # as published, so that a missed transpose raises no error
    ),
    "glm4-moe": ("Glm4Moe", {**_DEEPSEEK, "head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "deepseek-v2": ("DeepseekV2", {**_LATENT, **_DEEPSEEK, **_YARN, "topk_method": "group_limited_greedy"}),
    "deepseek-v2-lite": ("DeepseekV2", {**_LATENT, **_DEEPSEEK, "q_lora_rank": None}),
    "deepseek-v3": ("DeepseekV3", {**_LATENT, **_DEEPSEEK, **_YARN}),
    "deepseek-v3-halves": ("DeepseekV3", {**_LATENT, **_DEEPSEEK, "rope_interleave": False, "attention_bias": True}),
    "longcat": ("LongcatFlash", _LONGCAT),
    "longcat-lite": ("LongcatFlash", {**_LONGCAT, **_YARN}),
}
_MULTIMODAL = {  # the rest of their configs
    "gemma3-multimodal": {"vision_config": _TOWER},
    "gemma4-multimodal": {
        "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
    },
    "gemma4-unified": {},
    "qwen3.5-multimodal": {"vision_config": {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 72}},
}
_MULTIMODAL["qwen3.5-moe-multimodal"] = _MULTIMODAL["qwen3.5-multimodal"]
HYBRIDS = ["gemma2", "gemma3", "gemma4", "qwen3.5", "jet-nemotron"]  # one of each family
MIXTURES = ["mixtral", "qwen3-moe", "qwen3-next", "qwen3.5-moe-multimodal", "gemma4-moe", "gpt-oss", "glm4-moe"]
MIXTURES += ["deepseek-v2", "deepseek-v3", "longcat-lite"]
RECURRENT = ["qwen3.5", "jet-nemotron", "qwen3-next", "qwen3.5-moe-multimodal"]


def random_ids(length, seed=0):
    draw = random.Random(seed)
    return [draw.randrange(256) for _ in range(length)]


def greedy(tokens, **more):
    return {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, **more}


def byte_tokenizer():
    """One token a byte, a few special ones, and a few that span several characters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, "<s>", "</s>", "<|turn|>", "ĠisĠa", "DEF", "abä", "¸Ńæ"]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|turn|>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


class Oracle:
    def __init__(self, model):
        self.model = model.eval()

    def logprobs(self, ids):
        """[positions, vocabulary], of the token after each position."""
        with torch.inference_mode():
            logits = self.model(torch.tensor([ids]), use_cache=False).logits[0]
        return logits.log_softmax(-1)

    def assert_greedy(self, prompt, result):
        """Every token is the one that transformers picks after the tokens before it."""
        output = result["output_ids"]
        expected = self.logprobs(prompt + output)[len(prompt) - 1 : -1]
        assert output and output == expected.argmax(-1).tolist()
        if entries := result["meta_info"].get("output_token_logprobs"):
            values = torch.tensor([value for value, _, _ in entries])
            torch.testing.assert_close(values, expected.amax(-1), atol=1e-3, rtol=0)

    def assert_scores(self, prompt, result):
        """However the tokens were picked, each has the log-probability that transformers gives it."""
        output, entries = result["output_ids"], result["meta_info"]["output_token_logprobs"]
        expected = self.logprobs(prompt + output)[len(prompt) - 1 :][range(len(output)), output]
        assert output
        torch.testing.assert_close(torch.tensor([value for value, _, _ in entries]), expected, atol=1e-3, rtol=0)


class Checkpoint(Oracle):
    def __init__(self, name, folder, by_four=False):
        torch.manual_seed(0)
        jet = name == "jet-nemotron"
        super().__init__(_jet_model(folder, by_four) if jet else _transformers_model(name, folder, by_four))
        self.folder, self.tokenizer = folder, byte_tokenizer()
        self.tokenizer.save_pretrained(folder)


def transformers_config(name, by_four=False):
    """And its model's class."""
    family, changes = VARIANTS[name]
    shape = {**SHAPE, **changes}
    if by_four:
        shape |= {key: 4 for key in ("num_attention_heads", "num_key_value_heads") if shape[key] == 6}
        shape |= {key: 2 * shape[key] for key in ("linear_num_key_heads", "linear_num_value_heads") if key in shape}
    if name == "phi3-longrope":
        pairs = range(shape["hidden_size"] // shape["num_attention_heads"] // 2)
        factors = {"short_factor": [1 + pair / 4 for pair in pairs], "long_factor": [2.0 + pair for pair in pairs]}
        shape["rope_parameters"] = {"rope_type": "longrope", **factors}
    if name in _MULTIMODAL:
        kind = getattr(transformers, f"{family}ForConditionalGeneration")
        config = kind.config_class(text_config=shape, **_MULTIMODAL[name])
    else:
        kind = getattr(transformers, f"{family}ForCausalLM")
        config = kind.config_class(**shape)
    return config, kind


def _transformers_model(name, folder, by_four):
    (config, kind), family = transformers_config(name, by_four), VARIANTS[name][0]
    if family == "Gemma2":
        config._attn_implementation = "eager"  # the only one that caps its scores
    model = unsettled(kind(config), family)
    for layer in model.model.layers if family == "GptOss" else ():  # older releases do not read it
        layer.mlp.experts.limit = config.swiglu_limit
    model.save_pretrained(folder, max_shard_size="200KB" if family == "Qwen2" else "1GB")
    return with_ngrams(model, folder) if name == "longcat-lite" else model


def unsettled(model, family=""):
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # so that the state remembers past a chunk
            tensor.uniform_(-5, 0)
        elif key.endswith("embed_tokens.weight") and "Gemma" in family:  # or a tied model only repeats itself
            tensor *= 0.3
        elif key.endswith(("gate.weight", "classifier.weight")):  # some routers start at zero
            tensor.normal_(0, 0.15)
        elif key.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.05)
        elif tensor.ndim == 1 or key.endswith(
            "_proj_bias"
        ):  # norms start at one and biases at zero, which would hide mistakes
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def _jet_model(folder, by_four):
    """The reference checkpoint, with room for the tokenizer and a window longer than a page."""
    config = json.loads((REFERENCES / "jet-nemotron" / "config.json").read_text())
    config |= {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS}
    config["efficient_attention_config"]["swa"]["window_size"] = 24
    tensors = load_file(REFERENCES / "jet-nemotron" / "model.safetensors")
    if by_four:  # twice as many heads of half the size
        config["efficient_attention_config"]["jet"] |= {"num_heads": 4, "head_dim": 12}
        for key, x in tensors.items():
            if key.endswith(("A_log", "dt_bias", "a_proj.weight", "b_proj.weight")):
                tensors[key] = torch.cat([x, x.flip(0) * 0.8])
            elif key.endswith("o_norm.weight"):
                tensors[key] = x[:32].clone()
    (folder / "config.json").write_text(json.dumps(config))
    table = tensors["model.embed_tokens.weight"]
    more = torch.randn(VOCABULARY - len(table), table.shape[1]) * table.std()
    save_file(tensors | {"model.embed_tokens.weight": torch.cat([table, more])}, folder / "model.safetensors")
    return PlainJet(folder)


def speaking(checkpoint, tokenizer, name):
    """The folder of a copy that has this tokenizer."""
    folder = checkpoint.folder.with_name(f"{checkpoint.folder.name}-{name}")
    if not folder.exists():
        shutil.copytree(checkpoint.folder, folder)
        tokenizer.save_pretrained(folder)
    return folder
