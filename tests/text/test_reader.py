import json

import pytest

from tests.support.dialects import CALLS, SAMPLES, TEXT, THOUGHT, joined
from tests.text.chats import HELLO, chat_of, frame_of, read, tokenizer_of

families = pytest.mark.parametrize("family", SAMPLES)
NOW = [("call", "now"), ("arguments", "{}")]


@families
def test_each_family_is_detected_and_read(family):
    sample, chat = SAMPLES[family], chat_of(family)
    assert (chat.tool_parser, chat.reasoning_parser) == (sample.tool_parser, sample.reasoning_parser)
    assert read(frame_of(family), sample.output) == sample.parts


@families
def test_every_cut_of_an_output_reads_like_the_whole(family):
    frame, sample = frame_of(family), SAMPLES[family]
    for at in range(len(sample.output)):
        assert read(frame, [sample.output[:at], sample.output[at:]]) == sample.parts


@families
def test_arguments_stream_and_stay_open_when_the_limit_cuts_them(family):
    output, reader = SAMPLES[family].output, frame_of(family).reader()
    assert joined(reader.push(output[: output.index("rich")]))[-2:] == [CALLS[0], ("arguments", '{"city": "Zü')]
    assert reader.finish(complete=False) == []


@families
def test_only_the_first_call_is_reported_if_parallel_calls_are_off(family):
    parts = read(frame_of(family, parallel_tool_calls=False), SAMPLES[family].output)
    assert parts[parts.index(TEXT) + 1 :] == list(CALLS[:2])


@families
def test_no_calls_are_read_if_the_choice_is_none(family):
    parts = read(frame_of(family, tool_choice="none"), SAMPLES[family].output)
    assert parts[-1].kind == "text" and "Zürich" in parts[-1].text
    assert {part.kind for part in parts} <= {"thought", "text"}


@families
def test_special_markers_reach_the_reader_and_never_the_client(family):
    frame, sample = frame_of(family), SAMPLES[family]
    assert frame.kept == {tokenizer_of(family).special_tokens[marker] for marker in sample.special}
    stray = " ".join(sample.special)
    for part in read(frame, f"{sample.thought}So {stray}."):
        assert not any(marker in part.text for marker in sample.special)


@pytest.mark.parametrize("family", [name for name, sample in SAMPLES.items() if sample.thought])
@pytest.mark.parametrize("separate", [True, False])
def test_the_reader_says_when_it_is_in_a_thought(family, separate):
    reader, (before, after) = frame_of(family, separate_reasoning=separate).reader(), SAMPLES[family].thought.split("?")
    assert reader.may_think
    parts = reader.push(before + "?")
    assert reader.thinking and parts[-1].kind == ("thought" if separate else "text") and "Rain?" in parts[-1].text
    reader.push(after + "<|channel|>final<|message|>" * (family == "gpt_oss") + "Yes")
    assert not reader.thinking and not reader.may_think


def test_a_thought_that_is_not_separated_keeps_its_bounds():
    thought = SAMPLES["hermes"].thought
    assert read(frame_of("hermes", separate_reasoning=False), thought + "Yes") == [("text", thought + "Yes")]
    parts = read(frame_of("gemma4", separate_reasoning=False), SAMPLES["gemma4"].output)
    assert parts == [("text", "<think>\nRain?\n</think>Let me look."), *CALLS]


def test_the_first_state_comes_from_the_prompt():
    def begun(content):
        return frame_of("hermes", [*HELLO, {"role": "assistant", "content": content}], continue_final_message=True)

    assert frame_of("qwen3_coder").thought == ("<think>", "</think>", True)
    assert read(frame_of("qwen3_coder"), "Rain?", complete=False) == [THOUGHT]
    off = frame_of("qwen3_coder", reasoning_effort="none")
    assert not off.reader().may_think and read(off, "<think>a") == [("text", "<think>a")]
    assert read(begun("<think>\nWill it "), "Rain?</think>Yes") == [THOUGHT, ("text", "Yes")]
    assert read(begun("<think>Hm</think>It"), " rains") == [("text", " rains")]
    assert read(frame_of("hermes", [{"role": "user", "content": "Explain <think>"}]), "A tag") == [("text", "A tag")]
    assert not frame_of("llama3").reader().may_think and frame_of("llama3").thought is None


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama3", '{"name": "Alice", "parameters": {"age": 3}}'),
        ("llama3", '{"name": "now"}'),
        ("llama3", '{"answer": {"name": "now", "parameters": {}}}'),
        ("llama3", ' {"parameters": {"a":1},  "count": 2}\n'),
        ("hermes", "Write\n<tool_call>\nand then JSON.\n</tool_call>\n\n"),
        ("hermes", '<tool_call>{"arguments": {"a":1}}</tool_call>'),
        ("hermes", '  Use <think> and </think>. <tool_call>{"name": "no'),
        ("qwen3_coder", "<tool_call>\n<function=two words>\n</function>"),
        ("qwen3_coder", "Write\n\n<function=other>\n</function>"),
        ("gpt_oss", " to=be or not"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(family, text):
    assert read(frame_of(family, reasoning_effort="none"), list(text)) == [("text", text)]


def test_an_answer_in_json_is_not_held_back():
    assert joined(frame_of("llama3").reader().push('{"answer": "It')) == [("text", '{"answer": "It')]


@families
def test_a_bound_answer_may_spell_any_marker(family):
    sample = SAMPLES[family]
    answer = json.dumps({"name": "now", "parameters": {"quoted": sample.output}}, ensure_ascii=False)
    opening = sample.thought + "<|channel|>final<|message|>" * (family == "gpt_oss")
    assert read(frame_of(family), opening + answer, bound=True)[-1] == ("text", answer)
    assert read(frame_of(family), sample.thought + sample.calls, bound=True)[-2:] == sample.parts[-2:]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama3", '{"name": "now", "arguments": {}}'),
        ("llama3", '\n{"type": "function", "name": "now", "parameters": {}}'),
        ("hermes", '<tool_call>{ "name":"now" }</tool_call>'),
        ("hermes", '<tool_call>\n{"arguments": {}, "name": "now"}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}}\n</tool_call>\n'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}'),
        ("hermes", "<tool_call>\n{'arguments': {}, 'name': 'now'}\n</tool_call>"),
        ("hermes", '<tool_call>\n{{"name": "now", "arguments": {}}}\n</tool_call>'),
        ("qwen3_coder", "</think>\n\n<function=now>\n</function>\n</tool_call>"),
        ("mistral_list", '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "a1b2c3d4e"}]'),
        ("longcat", "</longcat_think><longcat_tool_call>now</longcat_tool_call>"),
        ("gpt_oss", " to=functions.now<|channel|>commentary json<|message|>{}"),
        ("gpt_oss", "<|channel|>analysis to=functions.now code<|message|>{}"),
    ],
)
def test_other_spellings_of_a_call(family, text):
    assert read(frame_of(family), list(text)) == NOW


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r'{"a": "</tool_call> \"}\n\u00e9", "b": [-1.5e3, {"c": null}]}', None),
        ('{"a": "two\nlines \\d",}', {"a": "two\nlines \\d"}),
        ("{'a': 'it\\'s \"so\"', b: True, 'c': [None, NaN]}", {"a": 'it\'s "so"', "b": True, "c": [None, "NaN"]}),
        (r'"{\"a\": 1}"', {"a": 1}),
        ('{"a": [1, 2}', {"a": [1, 2]}),
    ],
)
def test_slips_in_json_are_repaired(written, meant):
    call, arguments = read(frame_of("hermes"), list(f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>'))
    assert call.text == "f" and json.loads(arguments.text) == (meant or json.loads(written))


@pytest.mark.parametrize(
    ("written", "arguments", "text"),
    [
        ('{"a": 1, "city" "Paris"}', '{"a": 1}', '"city" "Paris"}'),
        ('["Paris"]', "{}", '["Paris"]'),
        ('{"a": [{"x"}, 2]}', '{"a": [{}]}', '"x"}, 2]}'),
    ],
)
def test_what_cannot_be_repaired_becomes_text(written, arguments, text):
    parts = read(frame_of("mistral"), list(f"[TOOL_CALLS]f[ARGS]{written}"))
    assert parts == [("call", "f"), ("arguments", arguments), ("text", text)]


def test_under_a_grammar_a_list_may_spell_the_tag_that_ends_it():
    tool = {"function": {"name": "f", "parameters": {"properties": {"k": {"type": "array"}}}}}
    text = '</think><tool_call>\n<function=f>\n<parameter=k>\n["</parameter>"]\n</parameter>\n</function>\n</tool_call>'
    _, arguments = read(frame_of("qwen3_coder", tools=[tool], tool_choice="required"), list(text))
    assert json.loads(arguments.text) == {"k": ["</parameter>"]}


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "gemma4", "mistral", "longcat"])
def test_a_call_inside_a_thought_counts_only_if_the_reply_ends_there(family):
    frame, sample = frame_of(family), SAMPLES[family]
    begun, rest = sample.thought.split("?")
    text = f"{begun}?{sample.calls}"
    assert read(frame, list(text)) == read(frame, text) == [THOUGHT, *CALLS]
    [cut], (draft, answer) = read(frame, list(text), complete=False), read(frame, list(f"{text}{rest}Yes"))
    assert cut.kind == draft.kind == "thought" and "Zürich" in cut.text and "Zürich" in draft.text
    assert answer == ("text", "Yes")


def test_a_value_ends_without_its_tag_unless_a_grammar_held_it():
    sample = SAMPLES["qwen3_coder"]
    assert read(frame_of("qwen3_coder"), list(sample.output.replace("\n</parameter>", ""))) == sample.parts
    text = sample.thought + sample.calls.replace("Zürich", "a\n<parameter=b>")
    arguments = read(frame_of("qwen3_coder", tool_choice="required"), text)[2]
    assert json.loads(arguments.text) == {"city": "a\n<parameter=b>", "days": 12}


def test_gemmas_strings_are_raw_and_its_values_nest():
    text = '<|tool_call>call:a:b{s:<|"|>"x", {y}\n\\n<|"|>,o:{k:[1,<|"|><|"|>,false]},<|"|>q k<|"|>:-2.5}<tool_call|>'
    call, arguments = read(frame_of("gemma4"), list(text))
    assert call.text == "a:b"
    assert json.loads(arguments.text) == {"s": '"x", {y}\n\\n', "o": {"k": [1, "", False]}, "q k": -2.5}


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": "array"}, "[{'a': True, 'b': None}, 'é']", [{"a": True, "b": None}, "é"]),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({"type": "integer"}, "2024-05-01", "2024-05-01"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"allOf": [{"$ref": "#/$defs/list"}]}, '[1, "a"]', [1, "a"]),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": "object"}, '{"a": ', '{"a": '),
        ({"type": {"odd": 1}, "anyOf": 5}, '{"a": 1}', {"a": 1}),
        ({}, "plain words", "plain words"),
    ],
)
def test_tagged_values_are_converted_by_the_schema(schema, written, meant):
    known = {"list": {"type": "array"}, "loop": {"$ref": "#/$defs/loop"}}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"k": schema}, "$defs": known}}}
    text = f"</think><tool_call>\n<function=f>\n<parameter=k>\n{written}\n</parameter>\n</function>\n</tool_call>"
    _, arguments = read(frame_of("qwen3_coder", tools=[tool]), list(text))
    assert json.dumps(json.loads(arguments.text)) == json.dumps({"k": meant})
