import codecs
import json
import re

import pytest
import torch

from plait.config.engine import EngineConfig
from plait.protocol.errors import ConfigError, RequestError
from plait.text.chat import Chat, ChatOptions
from plait.text.tools import MAX_TOOLS
from tests.support.checkpoints import BOS, byte_tokenizer
from tests.support.dialects import CALLS, SAMPLES, TOOLS
from tests.text.chats import HELLO, chat_of, frame_of, loaded, read, tokenizer_of

PLAIN = SAMPLES["plain"].template
HERMES = SAMPLES["hermes"].template
ASKED = [
    {"id": "call_first", "type": "function", "function": {"name": "weather", "arguments": CALLS[1].text}},
    {"id": "call_second", "type": "function", "function": {"name": "now", "arguments": ""}},
]
LOOP = [
    *HELLO,
    {"role": "assistant", "content": None, "reasoning": "Rain?", "tool_calls": ASKED},
    {"role": "tool", "tool_call_id": "call_first", "content": "wet"},
    {"role": "tool", "tool_call_id": "call_second", "content": "noon"},
]


def say(role, content):
    return {"role": role, "content": content}


def rendered(template, messages, config=None, **options):
    chat = chat_of("plain", chat_template=template, **config or {})
    return tokenizer_of("plain").decode(chat.prompt(messages, ChatOptions(**options)).ids)


def turns(template, messages, **options):
    text = rendered(template, messages, add_generation_prompt=False, **options)
    return re.findall(r"<\|turn\|>(\w+)\n(.*?)</s>", text, re.DOTALL)


def refusing(template, condition):
    check = f"{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
    return "{% for message in messages %}" + check + "{% endfor %}" + template


def test_a_chat_has_transformers_ids_and_one_bos():
    prompt = chat_of("hermes").prompt(HELLO, ChatOptions(tools=TOOLS))
    apply = SAMPLES["hermes"].tokenizer().apply_chat_template
    assert prompt.ids == apply(HELLO, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert prompt.ids.count(BOS) == 1
    assert prompt.ids[: prompt.reusable] == apply(HELLO, tools=TOOLS)["input_ids"]


def test_chat_options_reach_the_template():
    history = "<s><|turn|>user\nHello"
    assert rendered(PLAIN, HELLO, add_generation_prompt=False) == history + "</s>"
    assert rendered(PLAIN, HELLO, continue_final_message=True) == history
    defaults = {"default_chat_template_kwargs": '{"a": 1, "b": 2}'}
    assert rendered("{{ a }}{{ b }}", HELLO, defaults, chat_template_kwargs={"b": 3}) == "13"


def test_parts_null_content_and_the_developer_role_become_plain_messages():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [say("system", "So"), say("developer", parts), say("assistant", None) | {"tool_calls": []}]
    assert turns(HERMES, messages) == [("system", "So\n\na\nb"), ("assistant", "")]


@pytest.mark.parametrize("family", SAMPLES)
def test_earlier_calls_are_written_as_the_model_writes_them(family):
    text = tokenizer_of(family).decode(chat_of(family).prompt(LOOP, ChatOptions(tools=TOOLS)).ids)
    assert "The forecast." in text and "wet" in text and "noon" in text and "None" not in text
    written = re.search(r"<\|turn\|>assistant\n(.*?)</s>", text, re.DOTALL)[1]
    assert ("Rain?" in written) == (bool(SAMPLES[family].thought) and family != "deepseek_r1")
    frame = frame_of(family)
    assert read(frame, "</think>" * (family == "deepseek_r1") + written)[-4:] == list(CALLS)


@pytest.mark.parametrize("written", ["arguments | tojson", "arguments", "'' + arguments"])
def test_arguments_take_the_form_that_the_template_wants(written):
    assert CALLS[1].text in rendered(HERMES.replace("arguments | tojson", written), LOOP)


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("wanted", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_takes_the_name_that_the_template_wants(given, wanted):
    assert rendered(f"{{{{ messages[1].{wanted} }}}}", [*HELLO, say("assistant", "Yes") | {given: "Hm"}]) == "Hm"


def test_ids_are_shortened_only_for_a_template_that_insists_and_results_get_their_names():
    shows = HERMES.replace("{{ name }}", "{{ name }}#{{ call.id }}").replace(
        "{{ message.content }}", "{{ message.content }}{{ message.name }}#{{ message.tool_call_id }}"
    )
    assert "wetweather#call_first" in rendered(shows, LOOP)
    text = rendered(refusing(shows, "message.role == 'tool' and message.tool_call_id | length != 9"), LOOP)
    ids = re.findall(r"(?:weather|now)#(\w+)", text)
    assert ids[:2] == ids[2:] and len(set(ids)) == 2 and all(re.fullmatch("[a-zA-Z0-9]{9}", own) for own in ids)


@pytest.mark.parametrize(
    "template",
    [
        refusing(HERMES, "message.tool_calls | length > 1"),
        HERMES.replace("in message.tool_calls", "in message.tool_calls[:1]"),
    ],
    ids=["refuses", "drops"],
)
def test_a_template_for_single_calls_gets_each_before_its_result(template):
    _, first, wet, second, noon = turns(template, [*LOOP[:2], LOOP[3], LOOP[2]])
    assert (wet, noon) == (("tool", "wet"), ("tool", "noon"))
    assert "Zürich" in first[1] and '"now"' in second[1]


def test_text_beside_calls_joins_the_thought_if_the_template_refuses_both():
    template = refusing(HERMES, "message.tool_calls and message.content and message.thinking")
    text = rendered(template, [LOOP[0], LOOP[1] | {"content": "Wait."}, *LOOP[2:]])
    assert "<think>Rain?\n\nWait.</think><tool_call>" in text


def test_a_template_that_needs_descriptions_gets_empty_ones():
    template = "{% for tool in tools or [] %}{{ '[' + tool.function.description + ']' }}{% endfor %}" + HERMES
    assert rendered(template, HELLO, tools=[{"function": {"name": "f", "description": None}}]).startswith("[]<s>")


@pytest.mark.parametrize(
    ("schema", "shown", "meant"),
    [
        ({"enum": [1, 2], "default": 1}, "'=' + own.default", "=1"),
        (
            {"type": ["string", "null"]},
            "own.get('type', '') + own.anyOf | map(attribute='type') | join('|')",
            "string|null",
        ),
    ],
)
def test_a_schema_that_the_template_fails_on_is_put_more_plainly(schema, shown, meant):
    template = "{% for tool in tools or [] %}{% for own in tool.function.parameters.properties.values() %}"
    template += "{{ " + shown + " }}{% endfor %}{% endfor %}" + HERMES
    tools = [{"function": {"name": "f", "parameters": {"properties": {"k": schema}}}}]
    assert rendered(template, HELLO, tools=tools).startswith(meant + "<s>")
    assert json.dumps(schema) in rendered(HERMES, HELLO, tools=tools)


def test_a_users_text_joins_the_message_before_only_if_the_template_insists():
    messages = [say("user", "Notes"), *LOOP, say("user", "Stop"), say("user", "Now")]
    strict = refusing(HERMES, "message.role == 'user' and not loop.first and loop.previtem.role != 'assistant'")
    first, _, _, last = turns(strict, messages)
    assert (first, last) == (("user", "Notes\n\nHello"), ("tool", "noon\n\nStop\n\nNow"))
    assert len(turns(HERMES, messages)) == len(messages)


def test_a_message_that_a_refusal_quotes_is_escaped_and_cut():
    with pytest.raises(RequestError) as refusal:
        rendered("{{ raise_exception(messages[0].content) }}", [say("user", "a\n\x1b\ud800" + "b" * 9000)])
    assert str(refusal.value).isprintable() and len(str(refusal.value)) < 600


def test_a_model_without_a_format_is_told_of_tools_calls_and_results():
    system, user, assistant, results = turns(PLAIN, [say("system", "Be brief."), *LOOP], tools=TOOLS)
    assert system[1].startswith("Be brief.") and json.dumps(TOOLS[0]["function"]) in system[1]
    assert read(frame_of("plain"), system[1])[-2] == ("call", "function_name")
    assert (user, assistant) == (("user", "Hello"), ("assistant", SAMPLES["plain"].calls.strip()))
    assert results == ("user", "The function weather returned:\nwet\n\nThe function now returned:\nnoon")


@pytest.mark.parametrize("parser", ["deepseekv3", "deepseekv32", "qwen3_coder", "gemma4", "mistral"])
def test_a_template_that_ignores_tools_gets_them_in_the_named_format(parser):
    prompt = chat_of("plain", tool_call_parser=parser).prompt(LOOP, ChatOptions(tools=TOOLS))
    system, _, assistant, *_ = tokenizer_of("plain").decode(prompt.ids).split("</s>")
    assert "The forecast." in system and read(prompt.frame, assistant)[1:] == list(CALLS)


@pytest.mark.parametrize(
    "template",
    [
        refusing(PLAIN, "message.role == 'system' and not loop.first"),
        PLAIN.replace("in messages", "in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"),
        PLAIN.replace("in messages", "in messages | sort(attribute='role', reverse=true)"),
    ],
    ids=["refuses", "drops", "moves"],
)
def test_later_system_messages_stay_where_they_stand(template):
    messages = [*HELLO, say("assistant", "Hi"), say("system", "Rule"), say("user", "So"), say("developer", "More")]
    assert turns(PLAIN, messages)[2:] == [("system", "Rule"), ("user", "So"), ("system", "More")]
    assert sorted(turns(template, messages)) == [("assistant", "Hi"), ("user", "Hello"), ("user", "Rule\n\nSo\n\nMore")]


def test_system_text_joins_a_neighbour_if_the_template_has_no_other_place():
    no_system = refusing(HERMES, "message.role == 'system'")
    assert turns(no_system, [say("system", "Rule"), *HELLO]) == [("user", "Rule\n\nHello")]
    assert turns(no_system, [*LOOP, say("system", "Rule")])[-1] == ("user", "Rule")
    strict = refusing(no_system, "message.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    assert turns(strict, [*LOOP, say("system", "Rule")])[-1] == ("tool", "noon\n\nRule")


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_reasoning_effort_sets_the_templates_switch(switch):
    def seen(**options):
        template = f"{{% if {switch} is defined %}}{{{{ {switch} }}}}{{% endif %}} {{{{ reasoning_effort }}}}"
        return rendered(template, HELLO, **options)

    assert [seen(), seen(reasoning_effort="none"), seen(reasoning_effort="low")] == [" ", "False none", "True low"]
    assert seen(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "False low"


def test_an_effort_that_the_model_lacks_becomes_its_nearest():
    assert "Reasoning: low" in rendered(SAMPLES["gpt_oss"].template, HELLO, reasoning_effort="none")


def test_the_choice_decides_which_tools_are_shown_and_allowed():
    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}

    for choice, shown in [("none", []), (allowed("auto"), ["now"]), (allowed("required"), ["weather", "now"])]:
        assert re.findall(r'"name": "(\w+)"', rendered(HERMES, HELLO, tools=TOOLS, tool_choice=choice)) == shown
    lark = frame_of("hermes", tool_choice=allowed("required")).grammar(None)
    assert "now" in lark and "weather" not in lark


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "function", "function": {}}]}, "has no name"),
        ({"tools": [{"function": {"name": "two words"}}]}, "cannot be named 'two words'"),
        ({"tools": TOOLS * 2}, "Two tools are named 'weather'"),
        ({"tools": [{"type": "web_search"}]}, "type 'web_search' are not served"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "schema of type 'object'"),
        ({"tools": [{"function": {"name": "f", "description": 5}}]}, "description of the tool 'f' must be text"),
        ({"tools": [{"function": {"name": "f", "parameters": {"enum": {1}}}}]}, "must be plain JSON"),
        ({"tools": TOOLS[:1] * (MAX_TOOLS + 1)}, f"may have {MAX_TOOLS} tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "wether"}}}, "mean 'weather'"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": TOOLS[0]}, "no tool to call"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice cannot be 'any'"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(RequestError, match=cause):
        rendered(HERMES, HELLO, **options)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_calls": "f"}, "must be a list of calls"),
        ({"tool_calls": 0}, "must be a list of calls"),
        ({"reasoning": 0}, "reasoning must be text"),
        ({"content": torch.ones(2, device="meta")}, "content must be text"),
        ({"tool_calls": [{"id": "a"}]}, "needs a function with a name"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]}, "call to 'f' must be a JSON object"),
        ({"reasoning": ["a"]}, "reasoning must be text"),
    ],
)
def test_bad_history_is_refused(fields, cause):
    with pytest.raises(RequestError, match=cause):
        rendered(HERMES, [*HELLO, say("assistant", "") | fields])


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_templates_run_in_the_sandbox(template):
    with pytest.raises(RequestError, match="unsafe"):
        rendered(template, HELLO)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jinja", codecs.BOM_UTF8 + f"\n{HERMES}\n\n".replace("\n", "\r\n").encode()),
        ("a.txt", HERMES.encode("utf-16")),
        ("a.json", json.dumps({"chat_template": HERMES}).encode()),
    ],
    ids=["bom-crlf", "utf-16", "json"],
)
def test_a_template_file_as_people_save_it(tmp_path, name, data):
    (path := tmp_path / name).write_bytes(data)
    assert rendered(str(path), LOOP) == rendered(HERMES, LOOP)
    assert chat_of("plain", chat_template=str(path)).tool_parser == "hermes"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"chat_template": "missing.jinja"}, "neither Jinja text nor a file"),
        ({"chat_template": "{% if %}"}, "not valid Jinja; fix line 1"),
        ({"tool_call_parser": "hermez"}, "did you mean 'hermes'"),
        ({"reasoning_parser": "qwen4"}, "did you mean 'qwen3'"),
        ({"default_chat_template_kwargs": "[]"}, "must be a JSON object"),
        ({"default_chat_template_kwargs": {"tools": []}}, "cannot set 'tools'"),
    ],
)
def test_bad_settings_stop_the_launch(config, cause):
    with pytest.raises(ConfigError, match=cause):
        chat_of("plain", **config)


def test_parsers_go_by_both_engines_names():
    for tool, reasoning, meant in [
        ("deepseek_v31", "deepseek_r1", ("deepseekv31", "deepseek-r1")),
        ("qwen3-xml", "none", ("qwen3_coder", None)),
        ("openai", "openai_gptoss", ("gpt-oss", "gpt-oss")),
        ("none", "auto", (None, "qwen3")),
    ]:
        chat = chat_of("hermes", tool_call_parser=tool, reasoning_parser=reasoning)
        assert (chat.tool_parser, chat.reasoning_parser) == meant


@pytest.mark.parametrize("family", ["mistral", "mistral_list", "longcat", "longcat_json"])
def test_a_name_with_two_forms_follows_the_template_or_else_the_vocabulary(family):
    sample = SAMPLES[family]
    for template in (None, PLAIN):
        chat = chat_of(family, tool_call_parser=sample.tool_parser, chat_template=template)
        frame = chat.prompt(HELLO, ChatOptions(tools=TOOLS)).frame
        assert read(frame, sample.thought + sample.calls)[-4:] == list(CALLS)


def test_with_parsers_off_the_reply_is_text_unless_a_call_is_required():
    chat, sample = chat_of("hermes", tool_call_parser="none", reasoning_parser="none"), SAMPLES["hermes"]
    assert read(chat.prompt(HELLO, ChatOptions(tools=TOOLS)).frame, sample.output) == [("text", sample.output)]
    assert read(chat.prompt(HELLO, ChatOptions(tools=TOOLS, tool_choice="required")).frame, sample.calls) == list(CALLS)


def test_without_a_template_only_chat_is_refused():
    published = byte_tokenizer()
    published.chat_template = None
    chat = Chat(loaded(published), EngineConfig(model_path="tiny"))
    assert (chat.tool_parser, chat.reasoning_parser, chat.raw_frame([5]).thought) == (None, None, None)
    with pytest.raises(RequestError, match="no chat template"):
        chat.prompt(HELLO, ChatOptions())
