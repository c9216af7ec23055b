"""Replies, conversations, schemas and grammars that hypothesis makes up."""

import json
import re
from contextlib import suppress
from functools import cache
from itertools import pairwise

import jsonschema
from hypothesis import assume, example, given, note, reject
from hypothesis import strategies as st
from llguidance import LLMatcher

from plait.protocol.errors import RequestError
from plait.protocol.params import SamplingParams
from plait.text.chat import ChatOptions
from plait.text.grammar import answer_rule, checked_size, refusal
from tests.support.dialects import SAMPLES, TOOLS
from tests.support.fuzzing import cut, fuzzed, spoiled, values, words
from tests.text.chats import HELLO, accepts, chat_of, guidance, read, tokenizer_of
from tests.text.test_chat import HERMES, refusing
from tests.text.test_frames import SCHEMAS, walk

families, randoms = st.sampled_from(list(SAMPLES)), st.randoms(use_true_random=True)
JUNK = ["\n\n\n", "\\u00", "\\ud83d", " " * 20, "None", "1e", "1e999", '{"arguments": {"a": 1}', '"name": "now"']
MARK = "§"
chat_for = cache(chat_of)


def frame_for(family, **options):
    return chat_for(family).prompt(HELLO, ChatOptions(**{"tools": TOOLS} | options)).frame


def tool(parameters):
    return [{"function": {"name": "f", "parameters": parameters}}]


@st.composite
def replies(draw):
    """A family, and its sample with some words replaced by junk or by its other words."""
    family = draw(families)
    pieces = re.findall(r"(?s)<[^<>]*>|\[[A-Z_/]+\]|\w+|.", SAMPLES[family].output)
    rng, junk = draw(randoms), words | st.sampled_from(JUNK + pieces)
    for new in draw(st.lists(junk, max_size=5)):
        at = rng.randrange(len(pieces) + 1)
        pieces[at : at + rng.choice([0, 0, 1, 2, 9])] = [new]
    return family, "".join(pieces)


@fuzzed(120)
@given(replies(), randoms)
def test_a_reply_reads_alike_however_it_is_cut_and_its_arguments_are_json(reply, rng):
    family, text = reply
    options = rng.choice([{}, {}, {"separate_reasoning": False}, {"tools": None}, {"tool_choice": "required"}])
    frame, complete, bound = frame_for(family, **options), rng.random() < 0.7, rng.random() < 0.1
    text = text if rng.random() < 0.6 else text[: rng.randrange(len(text) + 1)]
    whole = read(frame, text, complete, bound)
    assert read(frame, list(text), complete, bound) == read(frame, cut(rng, text), complete, bound) == whole
    for part, after in pairwise([*whole, None]):
        if after and after.kind == "arguments":
            assert part.kind == "call"
        if part.kind == "call" and complete:
            assert after.kind == "arguments" and isinstance(json.loads(after.text), dict)


@fuzzed(120)
@given(replies(), randoms)
def test_nothing_that_a_model_wrote_is_lost(reply, rng):
    family, text = reply
    at = rng.randrange(len(text) + 1)
    text = text[:at] + MARK + text[at:]
    assume(not re.search(rf"<\|(channel|constrain)\|>[^<]*{MARK}", text))  # a header's notes are no part of a reply
    parts = read(frame_for(family), text)
    said = "".join(part.text for part in parts).replace("\\u00a7", MARK)
    note(repr((text, parts)))
    assert said.count(MARK) == text.count(MARK)


@fuzzed(50)
@given(families, st.dictionaries(st.from_regex(r"[a-zé_][\w .-]{0,4}\w", fullmatch=True), values, max_size=3), randoms)
def test_a_call_that_plait_writes_is_read_back(family, arguments, rng):
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    schema = {"properties": {key: {"type": kinds.get(type(value), "null")} for key, value in arguments.items()}}
    frame = frame_for(family, tools=tool(schema))
    text = SAMPLES[family].thought + frame.dialect.calls.write([("f", arguments)])
    call, written = read(frame, cut(rng, text))[-2:]
    assert call == ("call", "f") and json.loads(written.text) == arguments


STRICT = [
    refusing(HERMES, "message.role == 'system'"),
    refusing(HERMES, "message.role == 'user' and not loop.first and loop.previtem.role != 'assistant'"),
    refusing(HERMES, "message.tool_calls | length > 1 or (message.tool_calls and message.content)"),
    refusing(HERMES, "message.role == 'tool' and message.tool_call_id | length != 9"),
]


@st.composite
def conversations(draw):
    """Each text is a number of its own between marks."""
    texts, messages = (f"@{number}@" for number in range(99)), []
    for role in draw(
        st.lists(st.sampled_from(["system", "developer", "user", "assistant", "calls"]), min_size=1, max_size=6)
    ):
        if role != "calls":
            messages.append({"role": role, "content": next(texts)})
            continue
        ids = draw(st.lists(st.sampled_from([None, "a", "b", "call_0_0"]), min_size=1, max_size=3))
        calls = [{"id": own, "function": {"name": "now", "arguments": {"k": next(texts)}}} for own in ids]
        messages.append(
            {"role": "assistant", "content": draw(st.sampled_from([None, next(texts)])), "tool_calls": calls}
        )
        answered = draw(st.permutations(ids))[: draw(st.integers(0, 3))]
        messages += [{"role": "tool", "tool_call_id": own, "content": next(texts)} for own in answered]
    return messages


@fuzzed(50)
@given(st.sampled_from([sample.template for sample in SAMPLES.values()] + STRICT), conversations())
def test_every_text_of_a_conversation_reaches_the_prompt_once(template, messages):
    before = json.dumps(messages)
    prompt = chat_for("plain", chat_template=template).prompt(messages, ChatOptions(tools=TOOLS))
    shown = re.findall(r"@\d+@", tokenizer_of("plain").decode(prompt.ids))
    assert sorted(shown) == sorted(re.findall(r"@\d+@", before)) and json.dumps(messages) == before


@fuzzed(50)
@given(families, conversations(), values, randoms)
def test_a_spoiled_conversation_is_rendered_or_refused(family, messages, odd, rng):
    try:
        assert chat_for(family).prompt(spoiled(rng, messages, odd), ChatOptions(tools=TOOLS)).ids
    except RequestError as error:
        assert str(error).isprintable()


def _object(fields, required):
    return {"type": "object", "properties": fields, "required": list(fields)[:required]}


names = st.sampled_from(["a", "B", "a b", "é", "type", "$ref", "x:y", "1"])
leaves = st.one_of(
    st.fixed_dictionaries({"type": st.sampled_from(["string", "integer", "number", "boolean", "null", "object"])}),
    st.builds(
        lambda least, more: {"type": "string", "minLength": least, "maxLength": least + more}, *[st.integers(0, 3)] * 2
    ),
    st.builds(
        lambda own: {"type": "string", "pattern": own}, st.sampled_from(["^a+$", "^a|b$", r"^\d/$", "^(a|b)", "[$^]$"])
    ),
    st.fixed_dictionaries({"type": st.just("integer"), "minimum": st.integers(-9, 9), "maximum": st.integers(9, 99)}),
    st.fixed_dictionaries(
        {"enum": st.lists(st.sampled_from(["a", "1", "true", "null", "", 'a"', 1, 1.5, True, None]), min_size=1)}
    ),
    st.sampled_from([{}, {"type": ["string", "null"]}, {"type": ["integer", "string"]}, {"$ref": "#/$defs/small"}]),
)
schemas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(_object, st.dictionaries(names, inner, max_size=3), st.integers(0, 3)),
        st.fixed_dictionaries(
            {"type": st.just("array"), "items": inner, "minItems": st.integers(0, 2), "maxItems": st.integers(2, 3)}
        ),
        st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=1, max_size=3)}),
        st.fixed_dictionaries({"allOf": st.lists(inner, min_size=1, max_size=1)}),
    ),
    max_leaves=4,
)


@fuzzed(30)
@given(families, st.dictionaries(names, schemas, max_size=3), st.integers(0, 3), randoms)
def test_what_a_tools_grammar_allows_is_read_as_arguments_that_fit(family, fields, required, rng):
    schema = _object(fields, required) | {"$defs": {"small": {"enum": [1, "one"]}}}
    frame = frame_for(family, tools=tool(schema), tool_choice="required", parallel_tool_calls=False)
    try:
        text = walk(rng, tokenizer_of(family), frame.grammar(None))
    except TimeoutError:
        reject()
    note(repr((family, fields, text, read(frame, text))))
    assume(not re.search(r"\d[eE]\+?\d{3}", text))  # a number too large for a float stays text
    call, arguments = [part for part in read(frame, text) if part.kind != "thought"]
    assert call.text == "f" and jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments.text))


@fuzzed(50)
@given(families, st.sampled_from(list(SCHEMAS.values())), values, randoms)
def test_a_spoiled_tool_is_refused_or_its_calls_are_read(family, schema, odd, rng):
    with suppress(RequestError):
        frame = frame_for(family, tools=tool(spoiled(rng, schema, odd)), tool_choice="required")
        arguments = dict.fromkeys(schema.get("properties", "a"), "1")
        assert read(frame, SAMPLES[family].thought + frame.dialect.calls.write([("f", arguments)]))[-2] == ("call", "f")
        frame.grammar(None)


def grammar_of(**constraint):
    return checked_size(f"start: {answer_rule(SamplingParams.parse(constraint), tokenizer_of('hermes').markers)}")


@fuzzed(40)
@given(words.filter(bool), words)
@example("\x7f", "")
def test_a_constraint_of_one_text_allows_that_and_no_other(text, other):
    pattern = "".join(f"\\{own}" if own in r"\.+*?()|[]{}^$#&-~" else own for own in text)
    tag = {"format": {"type": "const_string", "value": text}}
    for constraint in ({"choice": [text]}, {"regex": pattern}, {"structural_tag": tag}):
        allowed = [accepts(tokenizer_of("hermes"), grammar_of(**constraint), own) for own in (text, other)]
        assert allowed == [True, other == text], constraint


TAG = {"type": "tag", "begin": "<f>", "content": {"type": "json_schema", "json_schema": {}}, "end": ["</think>", "."]}
FORMATS = [
    {"type": "triggered_tags", "triggers": ["<"], "tags": [TAG, TAG | {"content": {"type": "any_text"}}]},
    {"type": "tags_with_separator", "tags": [TAG], "separator": ","},
    {"type": "or", "elements": [{"type": "regex", "pattern": "a"}, {"type": "grammar", "grammar": 'root ::= "a"'}]},
]
CONSTRAINTS = [
    {"structural_tag": {"format": {"type": "sequence", "elements": FORMATS}}},
    {"structural_tag": {"triggers": ["<"], "structures": [{"begin": "<f>", "schema": {}, "end": "."}]}},
    {"json_schema": SCHEMAS["get.all"]},
    {"ebnf": 'root ::= [a-z]+ more\nmore ::= "!"'},
    {"regex": "a"},
]


@fuzzed(60)
@given(st.sampled_from(CONSTRAINTS), values, randoms)
def test_a_spoiled_constraint_is_compiled_or_refused_in_one_line(constraint, odd, rng):
    [(name, value)] = constraint.items()
    try:
        params = SamplingParams.parse({name: spoiled(rng, value, odd)})
        rule = answer_rule(params, tokenizer_of("hermes").markers)
        if error := LLMatcher(guidance(tokenizer_of("hermes")), f"start: {rule}", log_level=0).get_error():
            assert "panic" not in error
            raise refusal(error)
    except RequestError as error:
        assert "\n" not in str(error)
