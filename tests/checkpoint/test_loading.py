"""Folders as users have them: resaved, incomplete, or in another format."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import plait
from plait.checkpoint import sources
from tests.support.checkpoints import BOS, Oracle, greedy, random_ids

PROMPT = random_ids(12)
NORM = "model.norm.weight"
INDEX = "model.safetensors.index.json"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny().folder, tmp_path / "a model é")


@pytest.fixture
def sharded(tiny, tmp_path):
    return shutil.copytree(tiny("qwen2").folder, tmp_path / "sharded")


def start(folder, **options):
    return plait.Engine(folder, **{"dtype": "float32", "max_total_tokens": 256, **options})


def answer(folder, **options):
    with start(folder, skip_tokenizer_init=True, **options) as engine:
        return engine.generate(input_ids=PROMPT, sampling_params=greedy(6), return_logprob=True)


def assert_refused(folder, message):
    with pytest.raises(plait.ConfigError, match=message) as caught:
        start(folder)
    assert "\n" not in str(caught.value)


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def test_shards_load_in_slices_with_or_without_an_index(tiny, sharded, monkeypatch):
    monkeypatch.setattr(sources, "_SLICE_ELEMENTS", 1000)
    (sharded / "consolidated.safetensors").write_bytes(b"not in the index")
    tiny("qwen2").assert_greedy(PROMPT, answer(sharded))
    (sharded / "consolidated.safetensors").rename(sharded / "._model.safetensors")
    (sharded / INDEX).unlink()
    tiny("qwen2").assert_greedy(PROMPT, answer(sharded))


@pytest.mark.parametrize("head", ["a copy", "its own"])
def test_a_tied_model_that_also_stores_an_output_layer_equals_transformers(folder, head):
    change_json(folder / "config.json", tie_word_embeddings=True)
    if head == "a copy":
        change_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    Oracle(transformers.AutoModelForCausalLM.from_pretrained(folder)).assert_greedy(PROMPT, answer(folder))


def test_a_tied_model_that_stores_only_its_output_layer_equals_transformers(folder):
    change_json(folder / "config.json", tie_word_embeddings=True)
    change_tensors(folder, {"model.embed_tokens.weight": None})
    Oracle(transformers.AutoModelForCausalLM.from_pretrained(folder)).assert_greedy(PROMPT, answer(folder))


@pytest.mark.parametrize(
    ("name", "spare"),
    [
        ("jet-nemotron", "lm_head.weight"),
        ("qwen3.5", "mtp.fc.weight"),
        ("qwen3.5-multimodal", "mtp.fc.weight"),
        ("gemma4", "model.layers.3.self_attn.k_proj.weight"),
        ("gemma4-unified", "model.audio_tower.weight"),
    ],
)
def test_tensors_that_text_has_no_use_for_are_ignored(tiny, tmp_path, name, spare):
    folder = shutil.copytree(tiny(name).folder, tmp_path / name)
    change_tensors(folder, {spare: torch.randn_like(load_file(folder / "model.safetensors").popitem()[1])})
    tiny(name).assert_greedy(PROMPT, answer(folder))


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
def test_the_language_model_is_found_under_each_of_its_prefixes(tiny, tmp_path, prefix):
    folder = shutil.copytree(tiny("gemma3").folder, tmp_path / "renamed")
    tensors = load_file(folder / "model.safetensors")
    save_file({name.replace("model.", prefix, 1): x for name, x in tensors.items()}, folder / "model.safetensors")
    tiny("gemma3").assert_greedy(PROMPT, answer(folder))


def test_raw_text_gets_gemmas_bos_though_its_tokenizer_adds_none(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4").folder, tmp_path / "gemma")
    change_json(folder / "tokenizer.json", post_processor=None)
    with start(folder) as engine:
        scored = {"sampling_params": greedy(0), "return_logprob": True, "logprob_start_len": 0}
        results = [*engine.generate(["Hi", "<s>Hi"], **scored), engine.chat(HELLO, **scored)]
        results.append(engine.generate(input_ids=PROMPT, **scored))
    prompts = [[entry[1] for entry in result["meta_info"]["input_token_logprobs"]] for result in results]
    tokenizer = tiny("gemma4").tokenizer
    chat = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert prompts == [tokenizer.encode("Hi")] * 2 + [chat, PROMPT]
    assert [prompt.count(BOS) for prompt in prompts] == [1, 1, 1, 0]


def test_empty_text_is_refused_where_no_bos_stands_in(folder):
    change_json(folder / "tokenizer.json", post_processor=None)
    with start(folder) as engine, pytest.raises(plait.RequestError, match="has no tokens"):
        engine.generate("", greedy(1))


def test_the_rotary_buffers_of_old_checkpoints_are_ignored(tiny, folder):
    change_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(6)})
    tiny().assert_greedy(PROMPT, answer(folder))


def test_dummy_weights_need_only_a_config_and_are_the_same_each_time(tiny, tmp_path):
    shutil.copy(tiny().folder / "config.json", tmp_path)
    first, second = (answer(tmp_path, load_format="dummy") for _ in range(2))
    assert first["output_ids"] == second["output_ids"] != answer(tiny().folder)["output_ids"]
    assert all(-10 < value < 0 for value, _, _ in first["meta_info"]["output_token_logprobs"])
    with start(tmp_path, load_format="dummy") as engine:
        assert len(engine.generate(input_ids=PROMPT, sampling_params=greedy(6))["output_ids"]) == 6
        with pytest.raises(plait.RequestError, match=r"no tokenizer.*token ids"):
            engine.generate("Hello")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n\n{text}\n\n\n\n".encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank-lines"],
)
def test_files_that_an_editor_resaved_read_like_the_clean_ones(tiny, sharded, resave):
    change_json(sharded / "generation_config.json", top_k=1)
    for path in [*sharded.glob("*.json"), sharded / "chat_template.jinja"]:
        path.write_bytes(resave(path.read_text(encoding="utf-8")))
    with start(sharded) as engine:
        result = engine.chat(HELLO, {"max_new_tokens": 6}, return_logprob=True, logprob_start_len=0)
    prompt = tiny().tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert [token for _, token, _ in result["meta_info"]["input_token_logprobs"]] == prompt
    tiny("qwen2").assert_greedy(prompt, result)


def test_numbers_written_as_text_or_with_a_point_read_as_numbers(tiny, folder):
    change_json(folder / "config.json", vocab_size="300", hidden_size=72.0, rms_norm_eps="1e-6", attention_dropout="?")
    with start(folder) as engine:
        tiny().assert_greedy(tiny().tokenizer.encode("Hi"), engine.generate("Hi", greedy(6), return_logprob=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks '{NORM}'; check that config.json and the weights belong together"),
        ({"model.extra": torch.ones(1)}, "no place for the checkpoint's 'model.extra'"),
        ({NORM: torch.ones(5)}, r"norm.weight is \(5,\) where the config implies \(72,\)"),
        (
            {NORM: None, "model.qweight": torch.ones(1, dtype=torch.int32)},
            "qweight is quantized as I32, and the config does not say",
        ),
        ({NORM: torch.ones(72).to(torch.float8_e4m3fn), "model.scale": torch.ones(1)}, "quantized as F8_E4M3"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_named(folder, changes, message):
    change_tensors(folder, changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "model.layers.1.self_attn.k_proj.weight"),
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("llama", "lm_head.weight"),
        ("llama-biased", "model.layers.0.self_attn.v_proj.bias"),
        ("gemma4", "model.layers.1.self_attn.k_proj.weight"),  # later layers share its keys, and may lack their own
        ("qwen3.5", "model.layers.0.linear_attn.A_log"),
        ("deepseek-v3", "model.layers.1.mlp.experts.11.up_proj.weight"),
        ("deepseek-v3", "model.layers.1.mlp.shared_experts.down_proj.weight"),
        ("deepseek-v3", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("longcat-lite", "model.ngram_embeddings.embedders.5.weight"),
    ],
)
def test_a_missing_part_of_a_fused_stacked_or_optional_weight_is_named(tiny, tmp_path, name, tensor):
    folder = shutil.copytree(tiny(name).folder, tmp_path / name)
    change_tensors(folder, {tensor: None})
    with pytest.raises(plait.ConfigError, match=f"lacks '{tensor}';"):
        answer(folder)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "model.layers.2.mlp.up_proj.weight"),
        ("llama", "model.layers.0.self_attn.q_proj.bias"),
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("deepseek-v3", "model.layers.1.mlp.experts.12.up_proj.weight"),
        ("longcat-lite", "model.ngram_embeddings.embedders.6.weight"),
    ],
)
def test_a_layer_an_expert_or_a_part_that_the_config_does_not_count_is_named(tiny, tmp_path, name, tensor):
    folder = shutil.copytree(tiny(name).folder, tmp_path / name)
    change_tensors(folder, {tensor: torch.ones(72)})
    with pytest.raises(plait.ConfigError, match=f"no place for the checkpoint's '{tensor}';"):
        answer(folder)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_shard_is_named(sharded, kept):
    shard = max(sharded.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:kept])
    assert_refused(sharded, f"{shard.name} is truncated or damaged.*download it again")


def test_a_missing_shard_is_named(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    assert_refused(sharded, f"{shard.name} is missing.*download it again")


def test_two_checkpoints_in_one_folder_are_not_mixed(folder):
    shutil.copy((folder / "model.safetensors").rename(folder / "new.safetensors"), folder / "old.safetensors")
    assert_refused(folder, "is in both .*new.safetensors and old.safetensors")


@pytest.mark.parametrize("name", ["../model.safetensors", "a\0b", "\ud800"], ids=ascii)
def test_an_index_may_name_only_files_in_its_folder(sharded, name):
    change_json(sharded / INDEX, weight_map={NORM: name})
    assert_refused(sharded, "outside its folder")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "only pickled weights.*convert them to safetensors"),
        ("model.gguf", "only GGUF weights.*safetensors release"),
        ("notes.txt", 'no safetensors weights.*load_format="dummy"'),
    ],
)
def test_weights_in_another_format_are_refused(folder, name, message):
    (folder / "model.safetensors").rename(folder / name)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("config.json", b'{"architectures": [', "config.json is not readable as JSON"),
        ("config.json", b"[]", "config.json must hold a JSON object"),
        ("generation_config.json", b"", "generation_config.json is not readable as JSON"),
        ("tokenizer_config.json", b"{,}", "tokenizer_config.json is not readable as JSON"),
        ("tokenizer.json", b"{}", "tokenizer of .* cannot be loaded.*skip_tokenizer_init"),
        ("chat_template.jinja", "{{ 'café' }}".encode("cp1252"), "chat_template.jinja is not readable as UTF-8"),
        (INDEX, b"{}", "index.json has no 'weight_map'"),
    ],
)
def test_a_damaged_file_is_named(sharded, name, data, message):
    (sharded / name).write_bytes(data)
    assert_refused(sharded, message)


def test_a_missing_tokenizer_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    assert_refused(folder, "has no tokenizer.*skip_tokenizer_init")
    (folder / "tiktoken.model").write_text("IQ== 0\n")
    assert_refused(folder, "only a tiktoken.model.*convert it")


def test_without_a_template_only_chat_is_refused(folder):
    (folder / "chat_template.jinja").unlink()
    with start(folder) as engine:
        with pytest.raises(plait.RequestError, match="no chat template; send a plain prompt"):
            engine.chat(HELLO)
        assert len(engine.generate("Hello", greedy(3))["output_ids"]) == 3


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_read(folder):
    change_json(folder / "config.json", intermediate_size=1 << 28, num_hidden_layers=200)
    assert_refused(folder, "does not fit: .* TiB of float32 weights.*use a smaller model")
