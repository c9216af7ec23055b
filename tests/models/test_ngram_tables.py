"""LongCat's n-gram embedding in a running engine: what it hashes, and where its tables live."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from plait import ConfigError
from plait.checkpoint.loader import survey_model
from plait.config import sizing
from plait.runner import device, load
from plait.state.transfer import pinned
from tests.support.checkpoints import REFERENCES, greedy, random_ids
from tests.support.cores import OpenEngine, meta, preset_of
from tests.support.drafters import CHAIN, LOOKUP, TREE, blurred, drafted_by, narrowed, rewrite_config
from tests.support.ngrams import PlainNgrams

EOS, GIB = 7, 1 << 30


def tables_of(engine):
    return engine.runner.model._embed._grams.tables


@pytest.mark.parametrize("drafter", ["lookup", "tree"])
def test_hashes_after_hits_chunk_edges_rejected_drafts_and_eos_in_a_reused_row(tiny, drafter):
    checkpoint = tiny("longcat-lite")
    options = LOOKUP | CHAIN if drafter == "lookup" else drafted_by(blurred(checkpoint), TREE)
    engine = OpenEngine(checkpoint.folder, max_running_requests=1, chunked_prefill_size=32, **options)
    shared = random_ids(320)
    shared[31] = shared[62] = shared[96] = shared[318] = EOS
    prompts = [[*shared, 5, 6], [*shared, EOS, 9], [4], [EOS, EOS, 5]]
    results = engine.generate(prompts, narrowed(30), return_logprob=True)
    assert meta(results, "cached_tokens") == [0, 320, 0, 0] and any(EOS in r["output_ids"] for r in results)
    assert 0 < sum(meta(results, "spec_num_correct_drafts")) < sum(meta(results, "spec_num_proposed_drafts"))
    for prompt, result in zip(prompts, results, strict=True):
        output = result["output_ids"]
        expected = checkpoint.logprobs(prompt + output)[range(len(prompt) - 1, len(prompt) + 29), output]
        values = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
        assert values == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_plain_embedding_is_the_authors():
    folder = REFERENCES / "longcat-ngram"
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    model = transformers.LongcatFlashForCausalLM(transformers.LongcatFlashConfig(**config, head_dim=16))
    for name, target in model.state_dict().items():
        experts, _, parts = name.removesuffix("_proj").rpartition(".experts.")
        for expert in range(6) if experts else ():
            own = [tensors[f"{experts}.experts.{expert}.{part}_proj.weight"] for part in parts.split("_")]
            target[expert] = torch.cat(own)
        target.copy_(tensors.get(name, target))
    model.model.embed_tokens = PlainNgrams(model.model.embed_tokens, tensors, config)
    for case in json.loads((folder / "expected.json").read_text())["cases"]:
        logits = model(torch.tensor([case["prompt_ids"] + case["greedy_ids"][:-1]])).logits[0, -24:]
        assert logits.log_softmax(1).amax(1).tolist() == pytest.approx(case["logprobs"], abs=1e-3)


def test_a_cpu_reads_the_tables_from_the_file_in_its_type(tiny):
    folder = tiny("longcat-lite").folder
    engine = OpenEngine(folder, device="cpu", dtype="bfloat16")
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder / "model.safe") in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for table in tables_of(engine):
        assert table.dtype == torch.float32 and any(table.data_ptr() in part for part in mapped)
    assert len(engine.generate([1, 2, 3], greedy(3))["output_ids"]) == 3


def test_the_names_of_later_releases(tiny, tmp_path):
    checkpoint = tiny("longcat-lite")
    folder = shutil.copytree(checkpoint.folder, tmp_path / "later")
    tensors = {
        name.replace("ngram_embeddings.embedders.", "oe_embed_tokens").replace(
            "ngram_embeddings.post_projs.", "oe_embed_proj"
        ): x
        for name, x in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"model.mtp.norm.weight": torch.ones(72)}, folder / "model.safetensors")
    old = dict.fromkeys(("ngram_vocab_size_ratio", "emb_neighbor_num", "emb_split_num"))
    rewrite_config(folder, **old, oe_vocab_size_ratio=1.5, oe_neighbor_num=4, oe_split_num=2, eos_token_id=[EOS, 9])
    prompt = [3, 9, 4, EOS, 8, 8]
    checkpoint.assert_greedy(prompt, OpenEngine(folder).generate(prompt, greedy(4), return_logprob=True))


@pytest.mark.gpu
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_gpu_reads_pinned_tables_under_graphs_and_unpins_them(tiny, load_format, monkeypatch):
    checkpoint, prompt = tiny("longcat-lite"), random_ids(40)
    on_device = OpenEngine(checkpoint.folder, load_format=load_format, max_running_requests=2)
    monkeypatch.setattr(load, "table_home", lambda *_: "pinned")
    engine = OpenEngine(checkpoint.folder, load_format=load_format, max_running_requests=2)
    assert all(table.is_cuda for table in tables_of(on_device)) and all(t.is_pinned() for t in tables_of(engine))
    assert all(table.untyped_storage().nbytes() == table.nbytes for table in tables_of(engine))
    result, expected = (own.generate(prompt, greedy(20), return_logprob=True) for own in (engine, on_device))
    assert result["meta_info"]["output_token_logprobs"] == expected["meta_info"]["output_token_logprobs"]
    assert engine.runner.passes.replays[0] == 20
    address = tables_of(engine)[0].data_ptr()
    del engine
    gc.collect()
    assert not torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), 1).is_pinned()


def test_longcat_flash_lite_leaves_a_usable_cache_on_an_h100(monkeypatch):
    blueprint, gpu, free = preset_of("longcat-flash-lite"), torch.device("cuda"), int(78.5 * GIB)
    survey, _ = survey_model(blueprint.target.spec)
    assert (round(survey.bytes / GIB), round(survey.table_bytes / 1e9, 1)) == (69, 62.8)
    limits = sizing.choose_limits(blueprint, gpu=True, free=free, weights=survey.bytes)
    assert limits.request_tokens > 150_000 and (limits.rows, limits.step_tokens) == (256, 8192)

    def home(card, host):
        monkeypatch.setattr(device, "free_bytes", lambda _: host * GIB)
        return device.table_home(blueprint, gpu, survey.table_bytes, card * GIB - survey.bytes)

    assert [home(79, 100), home(139, 100), home(139, 50), home(280, 100)] == ["pinned", "pinned", "device", "device"]
    with pytest.raises(ConfigError, match=r"58\.5 GiB of lookup tables fit neither .* 60\.0 GiB of host memory"):
        home(79, 60)
    assert home(24, 32) == "device"  # and the weights are then refused


def test_host_memory_that_cannot_be_had_is_named():
    with pytest.raises(ConfigError, match="host memory could not be pinned"):
        pinned(1 << 50)
