"""What the options come to, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from tests.support.checkpoints import REFERENCES, greedy
from tests.support.drafters import rewrite_config

TARGET, ASSISTANT = str(REFERENCES / "gemma4"), str(REFERENCES / "gemma4-assistant")
SMALL = {"skip_tokenizer_init": True, "max_total_tokens": 256, "max_running_requests": 1, "chunked_prefill_size": 16}


def named(options):
    return {f"speculative_{key}": value for key, value in options.items()}


@pytest.mark.parametrize(
    ("options", "algorithm", "steps", "tokens"),
    [
        ({"algorithm": "ngram"}, "NGRAM", None, 12),
        ({"algorithm": "NGRAM", "num_draft_tokens": 17}, "NGRAM", None, 17),
        ({"draft_model_path": TARGET, "num_steps": 3}, "STANDALONE", 3, 4),
        ({"draft_model_path": ASSISTANT}, "FROZEN_KV_MTP", None, 8),
        ({"draft_model_path": ASSISTANT, "eagle_topk": 15}, "FROZEN_KV_MTP", None, 61),
        ({"draft_model_path": ASSISTANT, "eagle_topk": 8, "num_draft_tokens": 16}, "FROZEN_KV_MTP", None, 16),
        ({"draft_model_path": ASSISTANT, "num_steps": 3, "eagle_topk": 4}, "FROZEN_KV_MTP", 3, 13),
        (
            {"algorithm": "NEXTN", "draft_model_path": ASSISTANT, "num_steps": 5, "num_draft_tokens": 6},
            "FROZEN_KV_MTP",
            5,
            6,
        ),
        ({"algorithm": "EAGLE", "draft_model_path": ASSISTANT, "num_draft_tokens": 3}, "FROZEN_KV_MTP", None, 3),
        ({"config": {"method": "mtp", "model": ASSISTANT, "num_speculative_tokens": 2}}, "FROZEN_KV_MTP", 2, 3),
        ({"config": '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 2}'}, "NGRAM", 5, 6),
        ({"config": {"method": "draft_model", "model": TARGET}}, "STANDALONE", None, 8),
    ],
)
def test_what_is_in_force(options, algorithm, steps, tokens):
    with plait.Engine(TARGET, **SMALL, **named(options)) as engine:
        info = engine.get_server_info()
        result = engine.generate(input_ids=[5] * 20, sampling_params=greedy(6, logit_bias={5: 100}))
    assert [info[key] for key in named(dict.fromkeys(["algorithm", "num_steps", "num_draft_tokens"]))] == [
        algorithm,
        steps,
        tokens,
    ]
    assert result["output_ids"] == [5] * 6
    assert result["meta_info"]["spec_num_proposed_drafts"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "EAGLE3", "draft_model_path": TARGET}, "'EAGLE3' is not supported"),
        ({"algorithm": "NEXTN"}, "give speculative_draft_model_path"),
        ({"algorithm": "NGRAM", "draft_model_path": TARGET}, "leave out the draft model"),
        ({"algorithm": "NGRAM", "eagle_topk": 2}, "NGRAM drafts chains"),
        ({"algorithm": "EAGLE", "draft_model_path": TARGET}, "use STANDALONE"),
        ({"algorithm": "STANDALONE", "draft_model_path": ASSISTANT}, "use FROZEN_KV_MTP"),
        ({"num_steps": 3}, "No drafter was named"),
        ({"algorithm": "NGRAM", "num_steps": 0}, "speculative_num_steps cannot be 0"),
        ({"algorithm": "NGRAM", "num_steps": 3, "num_draft_tokens": 8}, "cannot be 8 .* give 4,"),
        ({"draft_model_path": TARGET, "num_steps": 2, "eagle_topk": 4, "num_draft_tokens": 4}, "give 5 to 21,"),
        ({"draft_model_path": TARGET, "num_steps": 8, "eagle_topk": 8}, "more than 62 drafts"),
        ({"draft_model_path": TARGET, "eagle_topk": 4, "num_draft_tokens": 4}, "topk=4; give 5 or more,"),
        ({"draft_model_path": TARGET, "eagle_topk": 16}, "16 tokens has no room for a round of 17"),
        ({"draft_model_path": "/no/such/folder"}, "The drafter cannot be used: There is no folder"),
        ({"config": "[1]"}, "speculative_config must be a JSON object"),
        ({"config": {"methd": "ngram"}}, "did you mean 'method'"),
        ({"config": {"method": "ngram"}, "num_steps": 2}, "give one or the others"),
        ({"config": {"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}}, "is more than"),
        ({"config": {"model": TARGET, "prompt_lookup_max": 4}}, "are for the method ngram"),
    ],
)
def test_options_that_are_refused(options, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.Engine(TARGET, **SMALL, **named(options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone_hidden_size": 96}, r"width \(backbone_hidden_size\) is 96 and the target's is 64"),
        ({"text_config": {"vocab_size": 512}}, "vocabulary size is 512 and the target's is 256"),
        ({"text_config": {"global_head_dim": 64}}, "head size in full_attention layers is 64 and the target's is 32"),
        ({"text_config": {"num_key_value_heads": 1}}, "number of KV heads in sliding_attention layers is 1"),
        ({"text_config": {"sliding_window": 16}}, "sliding_window is 16 and the target's is 8"),
        ({"text_config": {"rope_parameters": None, "rope_local_base_freq": 99}}, "rope settings for sliding_attention"),
        ({"text_config": {"hidden_size_per_layer_input": 4}}, "must be 0 in an assistant"),
        ({"num_centroids": 15}, "must divide the vocabulary of 256"),
        ({"num_centroids": 8}, "centroids.weight is .* where the config implies"),
    ],
)
def test_an_assistant_that_does_not_fit(tmp_path, changes, message):
    folder = rewrite_config(shutil.copytree(ASSISTANT, tmp_path / "assistant"), **changes)
    with pytest.raises(plait.ConfigError, match=f"The drafter cannot be used: .*{message}"):
        plait.Engine(TARGET, speculative_draft_model_path=folder, **SMALL)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(torch.Tensor.bfloat16, "holds token ids, but as BF16"), (torch.zeros_like, "each token once")],
)
def test_a_spoiled_token_ordering(tmp_path, spoil, message):
    path, name = (
        shutil.copytree(ASSISTANT, tmp_path / "assistant") / "model.safetensors",
        "masked_embedding.token_ordering",
    )
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: spoil(tensors[name])}, path)
    with pytest.raises(plait.ConfigError, match=message):
        plait.Engine(TARGET, speculative_draft_model_path=path.parent, **SMALL)


def test_models_that_do_not_belong_together(tiny):
    for model, drafter, message in (
        (ASSISTANT, None, "is an assistant, which cannot run alone"),
        (tiny().folder, ASSISTANT, "cannot assist a LlamaForCausalLM"),
        (tiny().folder, TARGET, "vocabulary size is 256 and the target's is 300"),
    ):
        with pytest.raises(plait.ConfigError, match=message):
            plait.Engine(model, speculative_draft_model_path=drafter, **SMALL)


def test_max_total_tokens_holds_one_request_with_its_drafter(tiny):
    options = {**SMALL, "speculative_draft_model_path": tiny("jet-nemotron").folder, "speculative_num_steps": 2}
    with plait.Engine(tiny("gemma4").folder, **options, load_format="dummy") as engine:
        result = engine.generate(input_ids=[1] * 200, sampling_params=greedy(56))
        assert len(result["output_ids"]) == 56 and result["meta_info"]["num_retractions"] == 0
