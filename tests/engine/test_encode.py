"""Decoders that embed, classify and score, and prompts that bring their own embeddings."""

import pytest
import torch
import transformers
from torch.nn.functional import normalize

import plait
from tests.support.checkpoints import SHAPE, byte_tokenizer, greedy, random_ids, unsettled
from tests.support.cores import OpenEngine, meta
from tests.support.encoders import assert_same, vectors, write_modules


@torch.no_grad()
def hidden_of(model, ids):
    return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0]


def write(folder, architecture, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = unsettled(kind(kind.config_class(**SHAPE, **changes))).eval().requires_grad_(False)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "jet-nemotron", "deepseek-v3"])
def test_the_last_token_is_pooled_in_chunks_on_a_hit_and_beside_decodes(tiny, name):
    checkpoint, first = tiny(name), random_ids(340)
    engine = OpenEngine(checkpoint.folder, chunked_prefill_size=100)
    for prompts, hits in (([first, [7]], [0, 0]), ([first, [*first, 1, 2]], [336, 336])):
        engine.submit([1, 2, 3], greedy(9))
        results = engine.encode(prompts)
        assert meta(results, "cached_tokens") == hits
        assert_same(vectors(results), normalize(torch.stack([hidden_of(checkpoint.model, p)[-1] for p in prompts])))


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_a_bare_model_embeds_with_matryoshka_dimensions(tmp_path, impl):
    model = write(tmp_path, "MistralModel", is_matryoshka=True, sliding_window=8)
    with plait.Engine(tmp_path, dtype="float32", max_total_tokens=256, model_impl=impl) as engine:
        result = engine.encode("Some words here", 10, rid="mine")
        with pytest.raises(plait.RequestError, match="loaded for embeddings"):
            engine.score("a", ["b"], [1])
    assert result["meta_info"]["id"] == "mine"
    assert_same(
        result["embedding"], normalize(hidden_of(model, byte_tokenizer().encode("Some words here"))[-1, :10], dim=0)
    )


def test_a_decoder_whose_modules_ask_for_the_mean_runs_whole(tmp_path):
    model, prompts = write(tmp_path, "Qwen2ForCausalLM"), [random_ids(60), random_ids(30), random_ids(3)]
    engine = OpenEngine(write_modules(tmp_path, {"pooling_mode": "mean"}), chunked_prefill_size=64)
    assert_same(vectors(engine.encode(prompts)), torch.stack([hidden_of(model, ids).mean(0) for ids in prompts]))
    with pytest.raises(plait.RequestError, match=r"is 64 tokens, but the prompt has 65.*raise chunked_prefill_size"):
        engine.encode(random_ids(65))


@pytest.mark.parametrize("family", ["Llama", "Olmo2"])
def test_a_decoder_classifies(tmp_path, family):
    model = write(tmp_path, f"{family}ForSequenceClassification", num_labels=3, pad_token_id=299)
    with plait.Engine(tmp_path, dtype="float32", max_total_tokens=256) as engine:
        scored = engine.score([5, 6], [[7], [8, 9]], item_first=True)
    assert_same(scored.scores, torch.cat([model(torch.tensor([ids])).logits for ids in ([7, 5, 6], [8, 9, 5, 6])]))


def test_score_gives_each_labels_probability_after_each_item(engine, tiny):
    query, items, labels = "q" * 330, ["one", "", "three"], [4, 200, 9]
    expected = torch.stack([tiny().logprobs(tiny().tokenizer.encode(query + item))[-1, labels] for item in items])
    scored = engine.score(query, items, labels)
    assert_same(torch.tensor(scored.scores).log(), expected, atol=1e-3)
    again = engine.score(query, items, labels, apply_softmax=True)
    assert_same(again.scores, expected.softmax(1))
    assert (again.prompt_tokens, again.cached_tokens) == (3 * 331 + 8, 3 * 320)
    assert_same(engine.score([1], [[2]], labels, item_first=True).scores, tiny().logprobs([2, 1])[-1:, labels].exp())
    assert engine.score("a", [], labels, True).scores == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", ["b"]), "needs label_token_ids"),
        (("a", ["b"], []), "label_token_ids cannot be"),
        (("a", ["b"], [300]), "outside the vocabulary"),
        (("a", [[1]], [1]), "With a query of text, items cannot be"),
        (([1], ["b"], [1]), "With a query of token ids"),
        ((None, ["b"], [1]), "query must be text or token ids"),
    ],
)
def test_a_bad_score_is_refused(engine, arguments, message):
    with pytest.raises(plait.RequestError, match=message):
        engine.score(*arguments)


def test_a_model_that_generates_does_not_rerank(engine):
    with pytest.raises(plait.RequestError, match="use score"):
        engine.rerank("a", ["b"])


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3.5", {"speculative_algorithm": "NGRAM"}), ("gemma3", {}), ("llama", {"model_impl": "transformers"})],
)
def test_embeddings_in_place_of_ids_survive_chunks_and_preemption_and_are_never_cached(tiny, name, options):
    checkpoint, prompts = tiny(name), [random_ids(40 + seed, seed) for seed in range(3)]
    embeds = [checkpoint.model.get_input_embeddings()(torch.tensor(ids)) for ids in prompts]
    engine = OpenEngine(checkpoint.folder, chunked_prefill_size=16, **options)
    engine.generate([0] * 340, greedy(1))  # the ids that stand in
    engine.cache.flush = lambda: None
    results = engine.generate(None, greedy(3), input_embeds=embeds)
    engine.squeeze(pages=10)
    results += engine.generate(None, greedy(40), input_embeds=[rows.tolist() for rows in embeds], return_logprob=True)
    for prompt, result in zip(prompts * 2, results, strict=True):
        checkpoint.assert_greedy(prompt, result)
    assert not any(meta(results, "cached_tokens")) and any(meta(results, "num_retractions"))


def test_what_reads_ids_needs_them_beside_the_embeddings(tiny):
    checkpoint, prompt = tiny("gemma4"), random_ids(9)
    engine, embeds = OpenEngine(checkpoint.folder), checkpoint.model.get_input_embeddings()(torch.tensor(prompt))
    checkpoint.assert_greedy(prompt, engine.generate(prompt, greedy(4), input_embeds=embeds))
    for ids, message in ((None, "give input_ids with input_embeds"), (prompt[1:], "9 rows for 8 input_ids")):
        with pytest.raises(plait.RequestError, match=message):
            engine.generate(ids, greedy(4), input_embeds=embeds)
    with pytest.raises(plait.RequestError, match="repetition_penalty and logprob_start_len read"):
        OpenEngine(tiny().folder).generate(None, {"repetition_penalty": 1.2}, input_embeds=embeds)
