"""For each family's formats: a tiny template that is detected as it, its marker tokens, and a sample reply."""

from dataclasses import dataclass

from plait.text.parts import Part
from tests.support.checkpoints import byte_tokenizer

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]
_JSON = '{"city": "Zürich", "days": 12}'
THOUGHT, TEXT = Part("thought", "Rain?"), Part("text", "Let me look.")
CALLS = (Part("call", "weather"), Part("arguments", _JSON), Part("call", "now"), Part("arguments", "{}"))


@dataclass(frozen=True)
class Sample:
    tool_parser: str
    reasoning_parser: str | None
    template: str
    thought: str  # as the model writes it after the template's generation prompt
    calls: str
    special: tuple[str, ...] = ()  # markers that are special tokens
    added: tuple[str, ...] = ()  # markers that are tokens, but not special ones
    text: str = TEXT.text
    call_parts: tuple[Part, ...] = CALLS

    @property
    def output(self):
        return self.thought + self.text + self.calls

    @property
    def parts(self):
        """Of `output`, as `joined` gives them."""
        return [*[THOUGHT] * bool(self.thought), TEXT, *self.call_parts]

    def tokenizer(self):
        """`byte_tokenizer` with this template and these markers. It still fits the tiny models' vocabulary."""
        published = byte_tokenizer()
        published.add_tokens(list(self.special), special_tokens=True)
        published.add_tokens(list(self.added))
        published.chat_template = self.template
        return published


def joined(parts):
    """With neighbours of one kind made one, but for calls."""
    whole = []
    for part in parts:
        if whole and whole[-1].kind == part.kind != "call":
            whole[-1] = Part(part.kind, whole[-1].text + part.text)
        else:
            whole.append(part)
    return whole


def _template(call, thought=(), opening="", calls=("", ""), note=""):
    """`call` writes one call from `name` and `arguments`."""
    return (
        "{{ bos_token }}" + note + "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
        "<|turn|>{{ message.role }}\n"
        "{% if message.reasoning_content %}" + "{{ message.reasoning_content }}".join(thought) + "{% endif %}"
        "{{ message.content }}{% if message.tool_calls %}" + calls[0] + "{% for call in message.tool_calls %}"
        "{% set name, arguments = call.function.name, call.function.arguments %}" + call + "{% endfor %}"
        f"{calls[1]}{{% endif %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + opening + "{% endif %}"
    )


def _each(pair):
    return "{% for key, value in arguments.items() %}" + pair + "{% endfor %}"


_ENVELOPE = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
_FIRST, _SECOND = f'{{"name": "weather", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}'
_THINK, _LONGCAT_THINK = ("<think>", "</think>"), ("<longcat_think>", "</longcat_think>")
_QWEN = (*_THINK, "<tool_call>", "</tool_call>")
_LONGCAT = (*_LONGCAT_THINK, "<longcat_tool_call>", "</longcat_tool_call>")
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_ALL, _END_ALL, _ONE, _END_ONE = (f"<｜tool▁{a}▁{b}｜>" for a in ("calls", "call") for b in ("begin", "end"))
_SEP, _DSML, _DEEPSEEK = "<｜tool▁sep｜>", "｜DSML｜", "{# <｜Assistant｜> #}"
_DEEPSEEK_TOKENS = (*_THINK, _ALL, _END_ALL, _ONE, _END_ONE, _SEP)
_FENCED = _ONE + "function" + _SEP + "{}\n```json\n{}\n```" + _END_ONE
_FENCED_TEMPLATE = _FENCED.format("{{ name }}", "{{ '' + arguments }}")
_FENCED_CALLS = f"{_ALL}{_FENCED.format('weather', _JSON)}\n{_FENCED.format('now', '{}')}{_END_ALL}"
_THINKING = "{{ '<think>' if thinking else '</think>' }}"

SAMPLES = {
    "hermes": Sample(
        "hermes",
        "qwen3",
        _template(f"<tool_call>\n{_ENVELOPE}\n</tool_call>", _THINK, _SWITCH),
        "<think>\nRain?\n</think>\n\n",
        f"\n<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
        added=_QWEN,
    ),
    "qwen3_coder": Sample(
        "qwen3_coder",
        "qwen3",
        _template(
            "<tool_call>\n<function={{ name }}>\n"
            + _each("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            _THINK,
            "<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}",
        ),
        "Rain?\n</think>\n\n",
        "\n\n<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n12\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        added=_QWEN,
    ),
    "llama3": Sample(
        "llama3",
        None,
        _template(_ENVELOPE.replace('"arguments"', '"parameters"'), note="{# <|start_header_id|>ipython #}"),
        "",
        f"<|python_tag|>{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
        special=("<|python_tag|>",),
    ),
    "mistral_list": Sample(
        "mistral",
        None,
        _template(_ENVELOPE + "{{ '' if loop.last else ', ' }}", calls=("[TOOL_CALLS][", "]")),
        "",
        f"[TOOL_CALLS] [{_FIRST}, {_SECOND}]",
        special=("[TOOL_CALLS]",),
    ),
    "mistral": Sample(
        "mistral",
        "mistral",
        _template("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}", ("[THINK]", "[/THINK]")),
        "[THINK]Rain?[/THINK]",
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        special=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    ),
    "gemma4": Sample(
        "gemma4",
        "gemma4",
        _template(
            "<|tool_call>call:{{ name }}{{ '{' }}"
            + _each("""{{ key }}:{{ '<|"|>' + value + '<|"|>' if value is string else value }},""")
            + "}<tool_call|>",
            ("<|channel>thought\n", "<channel|>"),
        ),
        "<|channel>thought\nRain?\n<channel|>",
        '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:12}<tool_call|><|tool_call>call:now{}<tool_call|>',
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "deepseek_v3": Sample(
        "deepseekv3", None, _template(_FENCED_TEMPLATE, calls=(_ALL, _END_ALL)), "", _FENCED_CALLS, (), _DEEPSEEK_TOKENS
    ),
    "deepseek_r1": Sample(
        "deepseekv3",
        "deepseek-r1",
        _template(_FENCED_TEMPLATE, opening="<think>\n", calls=(_ALL, _END_ALL), note=_DEEPSEEK),
        "Rain?\n</think>\n\n",
        _FENCED_CALLS,
        added=_DEEPSEEK_TOKENS,
    ),
    "deepseek_v31": Sample(
        "deepseekv31",
        "deepseek-r1",
        _template(
            _ONE + "{{ name }}" + _SEP + "{{ '' + arguments }}" + _END_ONE,
            opening=_THINKING,
            calls=(_ALL, _END_ALL),
            note=_DEEPSEEK,
        ),
        "",
        f"{_ALL}{_ONE}weather{_SEP}{_JSON}{_END_ONE}{_ONE}now{_SEP}{{}}{_END_ONE}{_END_ALL}",
        added=_DEEPSEEK_TOKENS,
    ),
    "deepseek_v32": Sample(
        "deepseekv32",
        "deepseek-r1",
        _template(
            f'<{_DSML}invoke name="{{{{ name }}}}">\n'
            + _each(f'<{_DSML}parameter name="{{{{ key }}}}" string="true">{{{{ value }}}}</{_DSML}parameter>\n')
            + f"</{_DSML}invoke>\n",
            opening=_THINKING,
            calls=(f"<{_DSML}function_calls>\n", f"</{_DSML}function_calls>"),
            note=_DEEPSEEK,
        ),
        "",
        f'\n\n<{_DSML}function_calls>\n<{_DSML}invoke name="weather">\n'
        f'<{_DSML}parameter name="city" string="true">Zürich</{_DSML}parameter>\n'
        f'<{_DSML}parameter name="days" string="false">12</{_DSML}parameter>\n</{_DSML}invoke>\n'
        f'<{_DSML}invoke name="now">\n</{_DSML}invoke>\n</{_DSML}function_calls>',
        added=(*_THINK, _DSML),
    ),
    "longcat_json": Sample(
        "longcat",
        "longcat",
        _template(f"<longcat_tool_call>\n{_ENVELOPE}\n</longcat_tool_call>", _LONGCAT_THINK),
        "<longcat_think>\nRain?\n</longcat_think>\n",
        f"\n<longcat_tool_call>\n{_FIRST}\n</longcat_tool_call>\n<longcat_tool_call>\n{_SECOND}\n</longcat_tool_call>",
        special=_LONGCAT,
    ),
    "longcat": Sample(
        "longcat",
        "longcat",
        _template(
            "<longcat_tool_call>{{ name }}\n"
            + _each(
                "<longcat_arg_key>{{ key }}</longcat_arg_key>\n<longcat_arg_value>{{ value }}</longcat_arg_value>\n"
            )
            + "</longcat_tool_call>\n",
            _LONGCAT_THINK,
            "<longcat_think>",
        ),
        "\nRain?\n</longcat_think>\n",
        "<longcat_tool_call>weather\n<longcat_arg_key>city</longcat_arg_key>\n"
        "<longcat_arg_value>Zürich</longcat_arg_value>\n<longcat_arg_key>days</longcat_arg_key>\n"
        "<longcat_arg_value>12</longcat_arg_value>\n</longcat_tool_call>\n"
        "<longcat_tool_call>now\n</longcat_tool_call>\n",
        special=(*_LONGCAT, "<longcat_arg_key>", "</longcat_arg_key>", "<longcat_arg_value>", "</longcat_arg_value>"),
    ),
    "gpt_oss": Sample(  # a call ends its reply, so it has only one
        "gpt-oss",
        "gpt-oss",
        _template(
            " to=functions.{{ name }}<|channel|>commentary json<|message|>{{ arguments | tojson }}",
            ("<|channel|>analysis<|message|>", "<|end|>"),
            note="Reasoning: {{ reasoning_effort }}",
        ),
        "<|channel|>analysis<|message|>Rain?<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        special=("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
        text="<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant",
        call_parts=CALLS[:2],
    ),
    "plain": Sample(
        "plain",
        None,
        "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}",
        "",
        f"\n<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
    ),
}
