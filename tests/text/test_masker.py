"""A mask worker's own decisions, in this process."""

import json
import random
import threading
from functools import cache

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from plait.protocol.masking import Opening, Order
from plait.protocol.params import SamplingParams
from plait.protocol.step import Nodes
from plait.text import guide, masker
from plait.text.grammar import answer_rule, json_rule
from tests.support.checkpoints import EOS, byte_tokenizer
from tests.support.dialects import SAMPLES
from tests.text.chats import frame_of, tokenizer_of

TOKENIZER = byte_tokenizer()
A, B = TOKENIZER.encode("ab", add_special_tokens=False)


@pytest.fixture
def worker():
    numbers, masks = np.zeros(5, np.int32), np.zeros((6, 10), np.int32)
    return masker.Masker(LLTokenizer(TOKENIZER.backend_tokenizer.to_str(), 300, EOS), guide.Sheet(numbers, masks))


def opened(worker, key, pattern=None, grammar=None, stop=EOS):
    order = Order([Opening(key, grammar or f"start: /{pattern}/", None, frozenset([stop]))])
    while key not in worker.obey(order).compiled:
        order = Order()


def allowed(worker, sample):
    bits = np.unpackbits(worker._sheet.bytes[worker._sheet.numbers[sample]], bitorder="little")
    return bits.nonzero()[0].tolist()


def test_other_requests_get_masks_while_a_grammar_compiles(worker, monkeypatch):
    go_on = threading.Event()
    opened(worker, 1, "ab")
    monkeypatch.setattr(masker, "LLMatcher", lambda *given, **more: go_on.wait() and LLMatcher(*given, **more))
    assert not worker.obey(Order([Opening(2, 'start: "b"', None, frozenset())], keys=[7, 1])).compiled
    assert worker._sheet.numbers[0] == 0 and allowed(worker, 1) == [A]
    assert not worker.obey(Order(seen=[([7, 1], [[B], [A]])], keys=[1])).compiled and allowed(worker, 0) == [B]
    go_on.set()
    while not worker.obey(Order()).compiled:
        pass


def test_a_grammar_with_slow_masks_fails(worker, monkeypatch):
    opened(worker, 1, "a+")
    monkeypatch.setattr(masker, "SLOW_STEP", -1)
    monkeypatch.setattr(masker, "SLOW_MASK", -1)
    *before, last = [worker.obey(Order(seen=[([1], [[A]])], keys=[1])).failures for _ in range(4)]
    assert not any(before) and "for one token" in last[1]


def test_a_lexer_that_runs_out_in_mid_reply_fails_its_request_and_no_later_one(worker, monkeypatch):
    def failures(key):
        opened(worker, key, "[ab]{100}")
        return [worker.obey(Order(seen=[([key], [[A]])], keys=[key])).failures for _ in range(99)]

    limits = LLParserLimits(max_lexer_states=30)
    monkeypatch.setattr(masker, "LLMatcher", lambda *given, **more: LLMatcher(*given, **more, limits=limits))
    first, *_, last = failures(1)
    monkeypatch.undo()
    assert not first and "states" in last[1] and not any(failures(2))


def test_what_was_sampled_past_the_end_is_no_fault(worker):
    opened(worker, 1, "a")
    assert not worker.obey(Order(seen=[([1], [[A, EOS, B]])], keys=[1])).failures


FORKED = 'start: "a" X "1" | "b" X "2"\nX: /x+/'


def after_drafts(worker, drafts, parents, seen=""):
    """The characters allowed at the root and after each draft."""
    drafts, seen = (TOKENIZER.encode(text, add_special_tokens=False) for text in (drafts, seen))
    nodes = Nodes([1 + len(drafts)], [len(drafts)], [[0, *drafts]], [[-1, *parents]])
    assert not worker.obey(Order(seen=[([1], [seen])], keys=[1], nodes=nodes)).failures
    return ["".join(sorted(TOKENIZER.decode(allowed(worker, sample)))) for sample in range(1 + len(drafts))]


def test_a_rejected_chain_leaves_no_mask_behind(worker):
    opened(worker, 1, grammar=FORKED)
    assert after_drafts(worker, "ax", [0, 1]) == ["ab", "x", "1x"]
    assert after_drafts(worker, "", [], seen="bx") == ["2x"]


def test_each_branch_of_a_tree_gets_its_own_masks(worker):
    opened(worker, 1, grammar=FORKED)
    assert after_drafts(worker, "abxx", [0, 0, 1, 2]) == ["ab", "x", "x", "1x", "2x"]


def test_drafts_pass_through_a_lexeme_that_llguidance_cannot_roll_back(worker):
    opened(worker, 1, grammar='start: x "1"\nx[max_tokens=5]: /x+/')
    assert after_drafts(worker, "x", [0]) == ["x", "1x"]


def test_a_parser_that_runs_out_in_a_draft_fails_its_request(worker, monkeypatch):
    limits = LLParserLimits(step_max_items=20)
    monkeypatch.setattr(masker, "LLMatcher", lambda *given, **more: LLMatcher(*given, **more, limits=limits))
    opened(
        worker, 1, grammar='start: "a" /[ab]/ (' + " | ".join(f'"{c}" "!"' for c in "cdefghijklmnopqrstuvwxyz") + ")"
    )
    assert after_drafts(worker, "", []) == ["a"]
    assert worker.obey(Order(keys=[1], nodes=Nodes([3], [2], [[0, A, B]], [[-1, 0, 1]]))).failures


def bounded(most, **more):
    return {"type": "string", "maxLength": most, **more}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


BY_SHAPE = {
    "alone": bounded(9),
    "records": {"items": record(name=bounded(12), tags={"items": bounded(3), "maxItems": 2}), "minItems": 9},
    "at least": record(a=bounded(8, minLength=5), b=bounded(1), c=bounded(0), d={"type": "string"}),
    "nullable": record(a={"anyOf": [bounded(6), {"type": "null"}]}, b=bounded(4, type=["string", "null"])),
    "free keys": {"type": "object", "properties": {"name": bounded(5)}, "additionalProperties": bounded(3)},
    "beside literals": record(a={"enum": ["name", "é"]}, pattern=bounded(7), b=bounded(20, format="email")),
    "referred to": record(a={"$ref": "#/$defs/a", "maxLength": 4}) | {"$defs": {"a": bounded(30)}},
}
IN_FULL = {
    "unbounded": record(a={"type": "string"}),
    "pattern": bounded(9, pattern="^[^n]*$"),
    "union": {"anyOf": [bounded(2), {"const": "namename"}]},
    "nested union": record(a={"anyOf": [record(b=bounded(2)), record(b={"const": "namename"})]}),
    "patterned keys": {"type": "object", "patternProperties": {"^.{3}$": bounded(2)}, "additionalProperties": False},
    "the probe": record(a={"const": "\U0010ffffname"}, b=bounded(3)),
}


@cache
def mixed_vocabulary():
    """Tokens that cross quotes, escapes and characters, and some ids past them that are unused."""
    rng = random.Random(0)
    pieces = ["name", "a", "b", " ", "é", "中", "😀", '"', '",', '":', '"}', '"]', "\\", "\\n", "\\u00", "\n", "\x7f"]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, special_tokens=["<e>"], initial_alphabet=alphabet)
    backend.train_from_iterator(("".join(rng.choices(pieces, [6] * 7 + [1] * 10, k=8)) for _ in range(5000)), trainer)
    return LLTokenizer(backend.to_str(), 2021, 0)


def masks_by_shape(tokenizer, grammar, lead=()):
    """Holds random walks to llguidance's own masks. Gives how many were made from shapes."""
    rng, words = random.Random(0), -(-tokenizer.vocab_size // 32)
    sheet = guide.Sheet(np.zeros(2, np.int32), np.full((3, words), -1, np.int32))
    worker = masker.Masker(tokenizer, sheet)
    for key in range(12):
        order, plain = Order([Opening(key, grammar, None, frozenset())]), LLMatcher(tokenizer, grammar)
        while key not in worker.obey(order).compiled:
            order = Order()
        tokens = list(lead)
        while plain.consume_tokens(tokens) and not plain.is_stopped() and rng.random() < 0.99:
            assert not worker.obey(Order(seen=[([key], [tokens])], keys=[key])).failures
            assert sheet.bytes[1].tobytes() == plain.compute_bitmask()[: 4 * words]
            tokens = [rng.choice(allowed(worker, 0))]
    return sum(worker._shapes._spread.cache_info()[:2])


@pytest.mark.parametrize("name", BY_SHAPE | IN_FULL)
def test_masks_in_bounded_strings_are_those_of_plain_llguidance(name):
    grammar = "start: " + json_rule((BY_SHAPE | IN_FULL)[name])
    assert bool(masks_by_shape(mixed_vocabulary(), grammar)) == (name in BY_SHAPE)


DRAFTED = {
    "forked": 'start: ("a" X "1" | "b" X "2")+\nX: / +/',
    "forced": 'start: ("name" ("a" X "1" | "b" X "2"))+\nX: / +/',
    "bounded": "start: " + json_rule(BY_SHAPE["records"] | {"type": "array", "minItems": 99}),
}


@pytest.mark.parametrize("name", DRAFTED)
@pytest.mark.parametrize("tree", [False, True])
def test_masks_of_random_drafts_are_those_of_fresh_matchers(name, tree):
    rng, tokenizer = random.Random(0), mixed_vocabulary()
    sheet = guide.Sheet(np.zeros(6, np.int32), np.zeros((7, 64), np.int32))
    worker, unused = masker.Masker(tokenizer, sheet), LLMatcher(tokenizer, DRAFTED[name])

    def fresh(tokens):
        matcher = unused.deep_copy()
        assert matcher.consume_tokens(tokens)
        return np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()

    opened(worker, 1, grammar=DRAFTED[name], stop=0)
    reply, seen = [], []
    while len(reply) < 150:
        paths, parents = [reply], [-1]
        for node in range(1, 6):
            parents.append(rng.randrange(node) if tree else node - 1)
            path = paths[parents[-1]]
            paths.append([*path, rng.choice([token for token in fresh(path) if token])])
        nodes = Nodes([6], [5], [[0] + [path[-1] for path in paths[1:]]], [parents])
        assert not worker.obey(Order(seen=[([1], [seen])], keys=[1], nodes=nodes)).failures
        assert [allowed(worker, node) for node in range(6)] == [fresh(path) for path in paths]
        kept = rng.choice(paths)
        kept = [*kept, rng.choice([token for token in fresh(kept) if token])]
        reply, seen = kept, kept[len(reply) :]
    assert (sum(worker._shapes._spread.cache_info()[:2]) > 20) == (name == "bounded")


@pytest.mark.parametrize("family", SAMPLES)
def test_shapes_follow_a_reply_through_its_thought(family):
    own, answer = tokenizer_of(family), json_rule(record(a=bounded(5)))
    tokenizer = LLTokenizer(own.backend.to_str(), eos_token=[own.eos_id])
    grammar = frame_of(family, tools=None).grammar(answer)
    lead = own.encode(SAMPLES[family].thought + "<|channel|>final<|message|>" * (family == "gpt_oss"))
    assert masks_by_shape(tokenizer, grammar, lead)
    masks_by_shape(tokenizer, grammar)
    assert not guide.Shapes.suit(frame_of(family).grammar(answer))  # a call's strings may be picky


@pytest.mark.parametrize("text", ['%json {"maxLength":1}', '%json {"maxLength":})\nTEXT_0: '])
def test_text_that_looks_like_a_schema_is_not_taken_for_one(text):
    tag = json.dumps({"format": {"type": "const_string", "value": text}})
    for params in (SamplingParams(regex=text), SamplingParams(choice=[text]), SamplingParams(structural_tag=tag)):
        assert not guide.Shapes.suit(f"start: ({answer_rule(params, {})})")
