"""Tiny random checkpoints, with transformers as their oracle."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 300
BOS, EOS, TURN = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
    "{% if message.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)
_SHAPE = {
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
}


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

    @torch.no_grad()
    def logprobs(self, ids):
        """[positions, vocabulary], of the token after each position."""
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)

    def assert_greedy(self, prompt, result):
        """Every token is the one that transformers picks after the tokens before it."""
        output = result["output_ids"]
        expected = self.logprobs(prompt + output)[len(prompt) - 1 : -1]
        assert output and output == expected.argmax(-1).tolist()
        if entries := result["meta_info"].get("output_token_logprobs"):
            values = torch.tensor([value for value, _, _ in entries])
            torch.testing.assert_close(values, expected.amax(-1), atol=1e-3, rtol=0)


class Checkpoint(Oracle):
    def __init__(self, name, folder):
        family, changes = VARIANTS[name]
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(**{**_SHAPE, **changes})
        super().__init__(getattr(transformers, f"{family}ForCausalLM")(config))
        for parameter in self.model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide mistakes
                parameter.data += 0.2 * torch.randn_like(parameter)
        self.folder, self.tokenizer = folder, byte_tokenizer()
        self.model.save_pretrained(folder, max_shard_size="200KB" if family == "Qwen2" else "1GB")
        self.tokenizer.save_pretrained(folder)
