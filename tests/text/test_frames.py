import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from plait.config.engine import EngineConfig
from plait.protocol.errors import RequestError
from plait.text.chat import Chat, ChatOptions
from plait.text.grammar import json_rule
from tests.support.checkpoints import byte_tokenizer
from tests.support.dialects import SAMPLES, TOOLS
from tests.text.chats import HELLO, accepts, chat_of, frame_of, loaded, matcher_of, read, tokenizer_of

families = pytest.mark.parametrize("family", SAMPLES)
FINAL = "<|channel|>final<|message|>"
ANSWER = {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False}
NODE = {"type": "object", "properties": {"id": {"const": 1}, "next": {"$ref": "#/$defs/node"}}, "required": ["id"]}
SCHEMAS = {
    "get": {
        "properties": {
            "text": {"type": "string", "minLength": 2, "maxLength": 9},
            "unit": {"enum": ["c", "cm", "12", None, 3]},
            "Count": {"type": "integer", "minimum": 3, "maximum": 40},
            "on": {"type": ["boolean", "null"]},
            "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
        },
        "required": ["unit", "code"],
    },
    "get.all": {
        "properties": {
            "odd key": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "sizes": {"type": "array", "items": {"enum": [1.5, "x"]}, "minItems": 1, "maxItems": 3},
            "node": {"$ref": "#/$defs/node"},
            "any": {},
        },
        "required": ["sizes"],
        "$defs": {"node": NODE},
    },
    "free": {"additionalProperties": {"type": "boolean"}},
    "none": {},
}
RICH = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
ENDS = [
    *("</think>", "</longcat_think>", "[/THINK]", "<channel|>", "<|end|>", '<|"|>'),
    *("\n</parameter>", "</｜DSML｜parameter>", "</longcat_arg_value>"),
]


def opening(family):
    return SAMPLES[family].thought + FINAL * (family == "gpt_oss")


@cache
def respelled(family, markers):
    """The family's tokenizer, had its markers all been special tokens, or plain text."""
    sample, published = SAMPLES[family], byte_tokenizer()
    published.add_tokens([*sample.special, *sample.added] if markers == "special" else [], special_tokens=True)
    published.chat_template = sample.template
    return loaded(published)


def walk(rng, tokenizer, lark):
    """Random tokens that the grammar allows, leaning toward those that close things."""
    matcher, tokens, size = matcher_of(tokenizer, lark), [], tokenizer.backend.get_vocab_size()
    pieces = [tokenizer.token_bytes(token) for token in range(size)]
    weights = [40 if own in b'"]}' or own.decode("latin1") in tokenizer.markers else 1 for own in pieces]
    while len(tokens) < 3000:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask[:size]).tolist()
        [token] = rng.choices(allowed, [weights[own] for own in allowed])
        run = [token]
        if len(allowed) > 100 and rng.random() < 0.3:  # free text would hardly ever spell its end
            ends = [tokenizer.encode(end) for end in ENDS]
            run = next((own for own in rng.sample(ends, len(ends)) if matcher.validate_tokens(own) == len(own)), run)
        if run == [tokenizer.eos_id]:
            assert matcher.is_accepting(), matcher.get_error()
            return b"".join(pieces[own] for own in tokens).decode()
        assert matcher.consume_tokens(run), matcher.get_error()
        tokens += run
    raise TimeoutError("The walk did not end.")


@families
@pytest.mark.parametrize("markers", ["published", "special", "text"])
def test_random_walks_through_a_grammar_read_as_valid_calls(family, markers):
    tokenizer = tokenizer_of(family) if markers == "published" else respelled(family, markers)
    chat, rng = Chat(tokenizer, EngineConfig(model_path="tiny")), random.Random(family + markers)
    frame = chat.prompt(HELLO, ChatOptions(tools=RICH, tool_choice="required")).frame
    for _ in range(4):
        text = walk(rng, tokenizer, frame.grammar(None))
        parts = [part for part in read(frame, text) if part.kind != "thought"]
        assert parts and [part.kind for part in parts] == ["call", "arguments"] * (len(parts) // 2), text
        for call, arguments in zip(parts[::2], parts[1::2], strict=True):
            assert jsonschema.Draft202012Validator(SCHEMAS[call.text]).is_valid(json.loads(arguments.text)), text


@families
def test_required_takes_the_familys_own_calls_and_no_text(family):
    sample, tokenizer = SAMPLES[family], tokenizer_of(family)
    lark = frame_of(family, tool_choice="required").grammar(None)
    assert accepts(tokenizer, lark, sample.thought + sample.calls)
    assert accepts(tokenizer, lark, sample.calls) == (not frame_of(family).reader().thinking)
    for wrong in (sample.output, sample.thought, sample.thought + sample.calls.replace("12", "1.5")):
        assert not accepts(tokenizer, lark, wrong)


@families
@pytest.mark.parametrize(
    "options",
    [{"tool_choice": TOOLS[1]}, {"tool_choice": "required", "parallel_tool_calls": False, "tools": TOOLS[1:]}],
)
def test_a_named_or_single_choice_is_one_call(family, options):
    lark, rng = frame_of(family, **options).grammar(None), random.Random(family)
    for _ in range(3):
        parts = read(frame_of(family), walk(rng, tokenizer_of(family), lark))
        assert [part for part in parts if part.kind != "thought"] == [("call", "now"), ("arguments", "{}")]


@families
def test_an_answer_is_bound_from_the_token_after_the_thought(family):
    sample, tokenizer, frame = SAMPLES[family], tokenizer_of(family), frame_of(family, tools=None)
    assert frame.grammar(None) is None and frame_of(family).grammar(None) is None
    lark = frame.grammar(json_rule(ANSWER))
    assert accepts(tokenizer, lark, opening(family) + '{"name": "x"}')
    for wrong in ('{{"name": "x"}', '```json\n{"name": "x"}', "\n" * 9 + "{}", "{" + " " * 40 + "}", sample.calls):
        assert not accepts(tokenizer, lark, opening(family) + wrong)
    text = walk(random.Random(family), tokenizer, lark)
    jsonschema.validate(json.loads(read(frame, text, bound=True)[-1].text), ANSWER)


@families
def test_with_tools_on_auto_an_answer_or_calls_may_follow(family):
    sample, tokenizer, lark = SAMPLES[family], tokenizer_of(family), frame_of(family).grammar(json_rule(ANSWER))
    assert accepts(tokenizer, lark, opening(family) + '{"name": "weather"}')
    assert accepts(tokenizer, lark, sample.thought + sample.calls)
    assert not accepts(tokenizer, lark, sample.output)


@pytest.mark.parametrize("family", [name for name, sample in SAMPLES.items() if sample.thought])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_the_grammar_takes_the_closer_that_a_budget_forces(family, tools):
    frame, tokenizer = frame_of(family, tools=tools), tokenizer_of(family)
    opener, closer, inside = frame.thought
    ids = tokenizer.encode(("" if inside else opener) + "Let me see <" + closer)
    assert matcher_of(tokenizer, frame.grammar("/yes/")).try_consume_tokens(ids) == len(ids)
    assert closer in opening(family)


@pytest.mark.parametrize("family", ["hermes", "gpt_oss"])
def test_a_raw_prompt_is_bound_at_once_unless_it_ends_in_a_thought(family):
    chat, tokenizer, whole = chat_of(family), tokenizer_of(family), opening(family)
    begun, rest = whole.split("?")
    for prompt in ("Say yes", whole):
        lark = chat.raw_frame(tokenizer.encode(prompt)).grammar("/yes/")
        assert [accepts(tokenizer, lark, text) for text in ("yes", "\nyes", whole + "yes")] == [True, False, False]
    frame = chat.raw_frame(tokenizer.encode("Say yes" + begun))
    assert frame.thought[2] and accepts(tokenizer, frame.grammar("/yes/"), f"any {{ thing{rest}yes")


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    "parameters",
    [{"required": 5, "properties": {"a": {}}}, {"properties": {"a": {"type": "string", "minLength": "x"}}}],
)
def test_a_broken_schema_is_refused_by_its_tools_name(family, parameters):
    frame = frame_of(family, tools=[{"function": {"name": "f", "parameters": parameters}}], tool_choice="required")
    with pytest.raises(RequestError, match="tool 'f' are no valid JSON schema"):
        frame.grammar(None)


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "gemma4"])
def test_keywords_that_no_grammar_enforces_do_not_bar_a_tool(family):
    fields = {
        "city": {"type": "string", "format": "path", "not": {"const": ""}},
        "days": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        "not": {"type": "array", "uniqueItems": True},
        "format": {"type": "object", "propertyNames": {"type": "string"}, "required": None},
    }
    tools = [{"function": {"name": "weather", "parameters": {"properties": fields, "required": None}}}, TOOLS[1]]
    sample, lark = SAMPLES[family], frame_of(family, tools=tools, tool_choice="required").grammar(None)
    assert accepts(tokenizer_of(family), lark, sample.thought + sample.calls)
    assert not accepts(tokenizer_of(family), lark, sample.thought + sample.calls.replace("12", "true"))
    assert "not" in lark and "format" in lark


def test_gemma_writes_objects_with_free_keys_in_its_own_way():
    fields = {"any": {"title": "Any"}, "env": {"type": "object", "additionalProperties": {"type": "string"}}}
    frame = frame_of(
        "gemma4", tools=[{"function": {"name": "f", "parameters": {"properties": fields}}}], tool_choice="required"
    )
    call = '<|tool_call>call:f{any:[{a b:1.5},null],env:{HOME:<|"|>/<|"|>}}<tool_call|>'
    assert accepts(tokenizer_of("gemma4"), frame.grammar(None), call)
    assert json.loads(read(frame, call)[1].text) == {"any": [{"a b": 1.5}, None], "env": {"HOME": "/"}}
    assert not accepts(tokenizer_of("gemma4"), frame.grammar(None), call.replace('<|"|>/<|"|>', "1"))


def test_descriptions_stay_out_of_the_grammar():
    fields = {"description": {"const": {"description": "kept"}, "description": "long " * 1000}}
    tools = [{"function": {"name": "f", "parameters": {"properties": fields, "required": ["description"]}}}]
    lark = frame_of("mistral", tools=tools, tool_choice="required").grammar(None)
    assert "long" not in lark
    assert accepts(tokenizer_of("mistral"), lark, '[TOOL_CALLS]f[ARGS]{"description": {"description": "kept"}}')


def test_a_schema_whose_choices_multiply_is_still_read_and_its_grammar_refused():
    choices = {"anyOf": [{"minimum": n} for n in range(300)], "oneOf": [{"maximum": n} for n in range(300)]}
    schema = {"properties": {"days": choices | {"enum": list(range(300))}}}
    frame = frame_of(
        "qwen3_coder", tools=[{"function": {"name": "weather", "parameters": schema}}], tool_choice="required"
    )
    assert read(frame, SAMPLES["qwen3_coder"].output) == SAMPLES["qwen3_coder"].parts
    with pytest.raises(RequestError, match="make a grammar of over"):
        frame.grammar(None)
