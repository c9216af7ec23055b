"""Each family's way to write a thought and a call. Reading, grammars and plain prompts all follow this data."""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from plait.protocol.errors import ConfigError, unknown_name

NAME = r"[\w.:/-]{1,256}"  # of a function


@dataclass(frozen=True)
class Channels:
    """For a reply that is a series of messages, each with a header, and each ended like a thought."""

    header: str  # a regex, with the groups `thought`, `answer` and `name`
    resume: str  # between a message's end and the next header
    answer: str  # the answer's header, up to `body`
    body: str


@dataclass(frozen=True)
class ThoughtFormat:
    names: tuple[str, ...]
    sign: str  # a regex that finds the format in a chat template
    opener: str
    closer: str
    inline: bool = False  # whether the template wants earlier thoughts inside the content
    channels: Channels | None = None
    efforts: tuple[tuple[str, str], ...] = ()  # for each reasoning_effort that the model lacks, its nearest


@dataclass(frozen=True)
class Tags:
    """Arguments as a list of tagged values: strings are raw, and other values are JSON."""

    before_text: str
    before_json: str
    after: str
    next_marks: tuple[str, ...] = ()  # which end a value too, since models forget `after`


@dataclass(frozen=True)
class CallFormat:
    names: tuple[str, ...]
    sign: str
    spellings: tuple[str, ...]  # of one call; the first is the usual one
    slip: str = ""  # another way to open one, which counts only if it names a tool
    lead: str = ""  # before the first call
    separator: str | None = ""  # None if a call ends the reply
    end: str = ""  # after the last call
    bare: bool = False  # whether a reply that opens with a call may leave out the lead
    tags: Tags | None = None
    quote: str = ""  # if set, keys are bare and sorted, and strings stand unescaped between two of these
    needs: ThoughtFormat | None = None

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        before, after = self.spellings[0].split("$arguments")
        written = (before.replace("$name", name) + self._arguments(values) + after for name, values in calls)
        return self.lead + (self.separator or "").join(written) + self.end

    def _arguments(self, values: Mapping[str, Any]) -> str:
        if not (tags := self.tags):
            return json.dumps(values, ensure_ascii=False)
        return "".join(
            tags.before_text.replace("$key", key) + value + tags.after
            if isinstance(value, str)
            else tags.before_json.replace("$key", key) + json.dumps(value, ensure_ascii=False) + tags.after
            for key, value in values.items()
        )


_RECIPIENT = rf"(?: ?to=(?:functions\.(?P<name>{NAME})|{NAME}))?"
_HARMONY = ThoughtFormat(
    ("gpt-oss", "openai_gptoss"),
    r"<\|channel\|>analysis",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    channels=Channels(
        rf"(?:<\|start\|>assistant)?{_RECIPIENT} ?<\|channel\|>(?:(?P<thought>analysis)|(?P<answer>final)|commentary)"
        rf"{_RECIPIENT}[^<]{{0,32}}(?:<\|(?:constrain|channel)\|>[^<]{{0,32}}){{0,2}}<\|message\|>",
        resume="<|start|>assistant",
        answer="<|channel|>final",
        body="<|message|>",
    ),
    efforts=(("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")),
)
# In both tables, the first format whose sign is in a template wins.
THOUGHT_FORMATS = (
    _HARMONY,
    ThoughtFormat(("gemma4",), r"<\|channel>", "<|channel>thought", "<channel|>"),
    ThoughtFormat(("longcat",), "longcat_think>", "<longcat_think>", "</longcat_think>"),
    ThoughtFormat(("mistral",), r"\[THINK\]", "[THINK]", "[/THINK]", inline=True),
    ThoughtFormat(("deepseek-r1", "deepseek-v3"), "(?s)^(?=.*<｜Assistant｜>).*</?think>", "<think>", "</think>"),
    ThoughtFormat(("qwen3", "qwen3-thinking", "nemotron_3", "nemotron_v3"), "</?think>", "<think>", "</think>"),
)

ENVELOPE = '{"name": "$name", "arguments": $arguments}'
_HERMES = f"<tool_call>\n{ENVELOPE}\n</tool_call>"
_LONGCAT_KEY = "<longcat_arg_key>$key</longcat_arg_key>\n<longcat_arg_value>"
_QWEN_KEY = "<parameter=$key>\n"
_DSML_KEY = '<｜DSML｜parameter name="$key" string='
PLAIN = CallFormat(("plain",), "(?!)", (_HERMES,), separator="\n")  # taught in the prompt, to a model with no format
CALL_FORMATS = (
    CallFormat(
        ("gpt-oss", "openai"),
        r"<\|channel\|>commentary",
        (
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            " to=functions.$name<|channel|>commentary json<|message|>$arguments",
        ),
        separator=None,
        needs=_HARMONY,
    ),
    CallFormat(("gemma4",), r"<\|tool_call>", ("<|tool_call>call:$name$arguments<tool_call|>",), quote='<|"|>'),
    CallFormat(
        ("longcat",),
        "<longcat_arg_key>",
        ("<longcat_tool_call>$name\n$arguments</longcat_tool_call>",),
        separator="\n",
        end="\n",
        tags=Tags(_LONGCAT_KEY, _LONGCAT_KEY, "</longcat_arg_value>\n"),
    ),
    CallFormat(
        ("longcat",),
        "<longcat_tool_call>",
        (f"<longcat_tool_call>\n{ENVELOPE}\n</longcat_tool_call>",),
        separator="\n",
        end="\n",
    ),
    CallFormat(
        ("mistral",),
        r"\[ARGS\]",
        ("[TOOL_CALLS]$name[ARGS]$arguments", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
    ),
    CallFormat(
        ("mistral",),
        r"\[TOOL_CALLS\]",
        (ENVELOPE, ENVELOPE[:-1] + ', "id": "$id"}'),
        lead="[TOOL_CALLS] [",
        separator=", ",
        end="]",
    ),
    CallFormat(
        ("deepseekv32",),
        "(?s)^(?=.*｜DSML｜).*function_calls>",
        ('<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',),
        lead="<｜DSML｜function_calls>\n",
        separator="\n",
        end="\n</｜DSML｜function_calls>",
        tags=Tags(_DSML_KEY + '"true">', _DSML_KEY + '"false">', "</｜DSML｜parameter>\n"),
    ),
    CallFormat(
        ("deepseekv3",),
        "(?s)<｜tool▁sep｜>.{0,80}```json",
        ("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",),
        lead="<｜tool▁calls▁begin｜>",
        separator="\n",
        end="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        ("deepseekv31",),
        "<｜tool▁sep｜>",
        ("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",),
        lead="<｜tool▁calls▁begin｜>",
        end="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        ("qwen3_coder", "qwen3_xml"),
        "(?s)^(?=.*<tool_call>).*<parameter=",
        ("<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",),
        slip="<function=$name>",
        separator="\n",
        end="\n",
        tags=Tags(_QWEN_KEY, _QWEN_KEY, "\n</parameter>\n", ("\n<parameter=", "\n</function>\n</tool_call>")),
    ),
    CallFormat(("hermes", "qwen", "qwen25"), r'(?s)^(?=.*<tool_call>).*"arguments\\?":', (_HERMES,), separator="\n"),
    CallFormat(
        ("llama3", "llama3_json"),
        r'(?s)^(?=.*<\|start_header_id\|>ipython).*"parameters\\?":',
        (ENVELOPE.replace('"arguments"', '"parameters"'),),
        lead="<|python_tag|>",
        separator="; ",
        bare=True,
    ),
    PLAIN,
)

Format = TypeVar("Format", ThoughtFormat, CallFormat)


def choose(formats: Sequence[Format], option: str, name: str, template: str, added_tokens: str) -> Format | None:
    """The format that an option names. Where a name has two, the template decides, or else the vocabulary."""
    if _key(name) == "none":
        return None
    if _key(name) == "auto":
        return next((own for own in formats if re.search(own.sign, template)), None)
    if not (named := [own for own in formats if _key(name) in map(_key, own.names)]):
        known = {"auto", "none", *(alias for own in formats for alias in own.names)}
        raise ConfigError(unknown_name(option, name, known))
    return next((own for text in (template, added_tokens) for own in named if re.search(own.sign, text)), named[-1])


def _key(name: str) -> str:
    return re.sub("[-_]", "", name.lower())
