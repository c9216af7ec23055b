"""Encoders against transformers and sentence-transformers. With a GPU, these run the tuned ops under graphs."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from torch.nn.functional import normalize

import plait
from tests.support.cores import OpenEngine, meta
from tests.support.drafters import rewrite_config
from tests.support.encoders import assert_same, text_of, vectors, write_encoder, write_modules
from tests.support.kernels import GPU, tuned

TEXTS = [text_of(words, seed) for seed, words in enumerate([5, 0, 62, 17, 5, 5, 30])]
PAIRS = [(TEXTS[0], text) for text in (TEXTS[3], TEXTS[6], "a")]
MEAN = {"pooling_mode_mean_tokens": True}


def start(folder, **options):
    return plait.Engine(folder, dtype="float32", **options)


@pytest.mark.parametrize("architecture", ["BertModel", "XLMRobertaModel", "DistilBertModel", "RobertaForMaskedLM"])
def test_without_modules_the_first_token_is_pooled_and_normalized(tmp_path, architecture):
    model, tokenizer = write_encoder(tmp_path, architecture)
    with start(tmp_path, is_embedding="Masked" in architecture, chunked_prefill_size=16) as engine:
        results, again = engine.encode(TEXTS), engine.encode(TEXTS[2])
    expected = model.base_model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).last_hidden_state[:, 0]
    assert_same(vectors(results), normalize(expected))
    assert meta(results, "prompt_tokens") == [7, 2, 64, 19, 7, 7, 32] and meta([again], "cached_tokens") == [0]


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_a_classifier_gives_its_logits_for_texts_and_pairs(tmp_path, family):
    model, tokenizer = write_encoder(tmp_path, f"{family}ForSequenceClassification", num_labels=3)
    with start(tmp_path) as engine:
        alone, paired = engine.encode(TEXTS), engine.encode(PAIRS)
        scored = engine.score(TEXTS[0], [text for _, text in PAIRS], apply_softmax=True)
        with pytest.raises(plait.RequestError, match="one output, and this one has 3"):
            engine.rerank("a", ["b"])
    assert_same(vectors(alone), model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits)
    expected = model(**tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")).logits
    assert_same(vectors(paired), expected)
    assert_same(scored.scores, expected.softmax(1))


@pytest.mark.parametrize("named", [None, "torch.nn.modules.linear.Identity"])
def test_reranking_gives_a_cross_encoders_scores(tmp_path, named):
    write_encoder(tmp_path, "BertForSequenceClassification", num_labels=1, sbert_ce_default_activation_function=named)
    query, documents = text_of(40), [TEXTS[0], text_of(40, 1), text_of(200), TEXTS[6], text_of(9000)]
    expected = CrossEncoder(str(tmp_path), device="cpu").rank(query, documents)
    with start(tmp_path) as engine:
        ranked = engine.rerank(query, documents, truncate=True)
        assert engine.rerank(query, documents, 2, False, truncate=True) == [
            {**entry, "score": pytest.approx(entry["score"], abs=1e-5), "document": None} for entry in ranked[:2]
        ]
        assert engine.rerank(query, []) == []
        logits, chances = (engine.score(query, documents, None, soft, truncate=True).scores for soft in (False, True))
        assert_same(chances, torch.tensor(logits).sigmoid())
        with pytest.raises(plait.RequestError, match="give the query as text"):
            engine.score([5], [[6]])
    assert [(entry["index"], entry["document"]) for entry in ranked] == [
        (entry["corpus_id"], documents[entry["corpus_id"]]) for entry in expected
    ]
    assert_same([entry["score"] for entry in ranked], [float(entry["score"]) for entry in expected])


@pytest.mark.parametrize(
    ("pooling", "more"),
    [
        (MEAN, ["Normalize"]),
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, []),
        ({"pooling_mode_lasttoken": True}, []),
    ],
)
def test_the_older_modules_files_are_followed(tmp_path, pooling, more):
    write_encoder(tmp_path, "BertModel")
    write_modules(tmp_path, {"pooling_mode_mean_tokens": False, **pooling}, *more)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 24}')
    oracle = SentenceTransformer(str(tmp_path), device="cpu")
    with start(tmp_path, chunked_prefill_size=70) as engine:
        results, whole = engine.encode(TEXTS), engine.encode(TEXTS, truncate=False)
        cosines = {entry["index"]: entry["score"] for entry in engine.rerank(TEXTS[0], TEXTS[1:])}
    expected = oracle.encode(TEXTS, convert_to_tensor=True)
    assert_same(vectors(results), expected)
    assert_same([cosines[index] for index in range(6)], torch.cosine_similarity(expected[:1], expected[1:]))
    oracle.max_seq_length = 66
    assert_same(vectors(whole), oracle.encode(TEXTS))


def test_a_model_as_sentence_transformers_saves_it_with_a_dense_module_and_matryoshka_sizes(tmp_path):
    write_encoder(tmp_path / "bare", "BertModel", matryoshka_dimensions=[8, 20])
    modules = [Transformer(str(tmp_path / "bare"), max_seq_length=24), Pooling(48, "mean_sqrt_len_tokens")]
    oracle = SentenceTransformer(modules=[*modules, Dense(48, 20), Normalize()], device="cpu")
    oracle.save(str(tmp_path), create_model_card=False)
    with start(tmp_path) as engine:
        assert_same(vectors(engine.encode(TEXTS)), oracle.encode(TEXTS))
        short = asyncio.run(engine.async_encode(TEXTS, dimensions=8))
        assert_same(vectors(short), oracle.encode(TEXTS, truncate_dim=8, normalize_embeddings=True))
        for dimensions, message in ((9, r"trained for \[8, 20\]"), (21, "<= 20"), (0, ">= 1")):
            with pytest.raises(plait.RequestError, match=message):
                engine.encode("a", dimensions)


def test_a_batch_is_packed_and_runs_the_tuned_ops(tmp_path):
    model, tokenizer = write_encoder(tmp_path, "BertModel")
    engine, steps = OpenEngine(write_modules(tmp_path, MEAN), tuned(), chunked_prefill_size=80), []
    forward, prompts = engine.runner.forward, tokenizer(TEXTS).input_ids
    engine.runner.forward = lambda plan: steps.append(plan.counts) or forward(plan)
    results = engine.encode(prompts)
    assert steps == [[64], [32, 19, 7, 7, 7, 2]] and engine.runner.passes.replays[0] == 2 * GPU
    assert_same(vectors(results), torch.cat([model(torch.tensor([ids]))[0].mean(1) for ids in prompts]))


def test_embeddings_stand_in_for_words_under_old_tensor_names(tmp_path):
    model, _ = write_encoder(tmp_path, "BertModel")
    path, embeds = tmp_path / "model.safetensors", torch.randn(2, 9, 48)
    old = {f"bert.{name}".replace("Norm.weight", "Norm.gamma"): tensor for name, tensor in load_file(path).items()}
    save_file({**old, "bert.embeddings.position_ids": torch.arange(66)}, path)
    with start(tmp_path) as engine:
        assert_same(vectors(engine.encode(input_embeds=embeds)), normalize(model(inputs_embeds=embeds)[0][:, 0]))


def test_the_default_dtype_stays_close(tmp_path):
    model, tokenizer = write_encoder(tmp_path, "BertModel")
    with plait.Engine(tmp_path) as engine:
        actual = vectors(engine.encode(TEXTS))
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt"))[0][:, 0]
    assert torch.cosine_similarity(actual, expected).min() > 0.995


def test_an_overflow_is_an_error_and_not_a_vector(tmp_path):
    write_encoder(tmp_path, "BertModel", initializer_range=200.0)
    with plait.Engine(tmp_path, dtype="float16") as engine, pytest.raises(plait.RequestError, match="overflow"):
        engine.encode(TEXTS)


def test_bad_calls_are_refused_and_harm_nothing(tmp_path):
    write_encoder(tmp_path, "BertModel")
    with start(tmp_path) as engine:
        for arguments, message in (
            ({"prompt": ["a", text_of(65)]}, "Prompt 1: The maximum context length is 66 .* has 67.*truncate=True"),
            ({"prompt": "a " * 10**7}, "maximum context length is 66"),
            ({"prompt": ["a", 5]}, "Prompt 1: A prompt must be text or a pair"),
            ({"prompt": "\ud800"}, "surrogate"),
            ({"prompt": "a", "dimensions": 8}, "neither is_matryoshka"),
            ({"prompt": "a", "input_ids": [1]}, "not both"),
            ({"prompt": "a", "truncat": True}, "did you mean 'truncate'"),
            ({"input_ids": [1], "truncate": True}, "cut ids and embeddings yourself"),
            ({"input_ids": [[1], []]}, "Prompt 1: The prompt has no tokens"),
            ({"input_ids": [31]}, "outside the vocabulary"),
            ({"input_embeds": [[0.0] * 47]}, r"a row of 48 numbers .* \(1, 47\)"),
            ({"input_embeds": [[0.0] * 48, [0.0]]}, "a row of 48 numbers"),
            ({"input_embeds": "abc"}, "a row of 48 numbers"),
            ({"input_embeds": [[float("nan")] * 48]}, "NaN"),
            ({"input_embeds": torch.zeros(67, 48)}, "maximum context length is 66"),
        ):
            with pytest.raises(plait.RequestError, match=message):
                engine.encode(**arguments)
        with pytest.raises(plait.RequestError, match="loaded for embeddings"):
            engine.generate("a")
        with pytest.raises(plait.RequestError, match="loaded for embeddings"):
            engine.score("a", ["b"], [1])
        assert engine.encode([]) == [] and len(engine.encode("a")["embedding"]) == 48


@pytest.mark.parametrize(
    ("changes", "modules", "options", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, None, {}, "cannot generate; give is_embedding"),
        ({"architectures": ["BertForTokenClassification"]}, None, {}, "a head that plait lacks"),
        ({"position_embedding_type": "relative_key"}, None, {}, "relative positions"),
        ({}, ({"pooling_mode": "weightedmean"},), {}, "pooling mode in .*1_Pooling.* cannot be 'weightedmean'"),
        ({}, (MEAN, "LayerNorm"), {}, "modules.json lists .*LayerNorm"),
        ({}, (MEAN, "Dense"), {}, "2_Dense/config.json, which modules.json names, is missing"),
        ({}, None, {"speculative_algorithm": "NGRAM"}, "no use for a drafter"),
        ({}, None, {"model_impl": "transformers"}, "only decoders"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, changes, modules, options, message):
    config = {"architectures": ["BertModel"], "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps({**config, "vocab_size": 9}))
    with pytest.raises(plait.ConfigError, match=message):
        start(rewrite_config(write_modules(tmp_path, *modules) if modules else tmp_path, **changes), **options)


REAL = ["How many people live in Berlin?", "Berlin has 3.5 million inhabitants.", "", "Ünïcode 中文 🙂", "word " * 200]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L12-v2", "intfloat/e5-small-v2"])
def test_real_embeddings_equal_those_of_sentence_transformers(name):
    with start(name) as engine:
        assert_same(vectors(engine.encode(REAL)), SentenceTransformer(name, device="cpu").encode(REAL))


@pytest.mark.hub
def test_a_real_cross_encoder_gives_its_scores():
    name, (query, *documents) = "cross-encoder/ms-marco-MiniLM-L6-v2", REAL
    with start(name) as engine:
        ranked = engine.rerank(query, documents)
    expected = CrossEncoder(name, device="cpu").predict([(query, documents[entry["index"]]) for entry in ranked])
    assert ranked[0]["index"] == 0
    assert_same([entry["score"] for entry in ranked], expected)
