"""Conversations to prompts, each with the frame that its reply is read and bound by."""

import re
from dataclasses import astuple, dataclass, replace
from typing import Any

import msgspec

from plait.config.engine import EngineConfig, json_option
from plait.protocol.errors import ConfigError, RequestError, shown
from plait.text.dialects.formats import CALL_FORMATS, PLAIN, THOUGHT_FORMATS, CallFormat, ThoughtFormat, choose
from plait.text.dialects.frame import Frame
from plait.text.dialects.reader import Dialect, Start
from plait.text.history import checked_messages, fitted, with_tools
from plait.text.template import Template
from plait.text.tokenizer import Tokenizer
from plait.text.tools import Tools, check_tools

_SWITCHES = {"enable_thinking": r"\benable_thinking\b", "thinking": r"\b(if|not|and|or) thinking\b"}


class ChatOptions(msgspec.Struct, frozen=True):
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    separate_reasoning: bool = True


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    reusable: int | None = None  # tokens before the generation suffix, which the next turn will repeat
    opens_turn: bool | None = None  # whether it ends in a user's message
    second_text: int | None = None  # where that begins, in a pair
    embeds: bytes | None = None  # in place of the ids' embeddings
    has_ids: bool = True  # False if `ids` only stand in beside those
    frame: Frame | None = None


class Chat:
    def __init__(self, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer, config.chat_template)
        self._defaults = json_option("default_chat_template_kwargs", config.default_chat_template_kwargs)
        if reserved := self._defaults.keys() & self._template.reserved:
            raise ConfigError(f"default_chat_template_kwargs cannot set {shown(min(reserved))}; leave it out.")
        clues = self._template.text, " ".join(tokenizer.markers)
        self._calls = choose(CALL_FORMATS, "tool_call_parser", config.tool_call_parser, *clues)
        if not self._calls and self._template.text and config.tool_call_parser.lower() == "auto":
            self._calls = PLAIN
        thoughts = choose(THOUGHT_FORMATS, "reasoning_parser", config.reasoning_parser, *clues)
        self._thoughts = (self._calls and self._calls.needs) or thoughts
        self.tool_parser = self._calls.names[0] if self._calls else None
        self.reasoning_parser = self._thoughts.names[0] if thoughts and self._thoughts else None
        self._switches = [name for name, sign in _SWITCHES.items() if re.search(sign, self._template.text)]
        self._thought_tokens = _markers(self._thoughts, tokenizer.markers)
        self._call_tokens = _markers(self._calls or PLAIN, tokenizer.markers)

    def prompt(self, messages: Any, options: ChatOptions, counted: bool = False) -> Prompt:
        """One that is only `counted` need not fit the context."""
        conversation, template = checked_messages(messages), self._template
        if not template.text:
            raise RequestError(
                "This model has no chat template; send a plain prompt (generate, /v1/completions or --raw) instead."
            )
        tools = check_tools(options.tools or (), options.tool_choice, options.parallel_tool_calls)
        variables = self._variables(options)
        calls, listed = self._calls or (PLAIN if tools.required else None), tools.listed
        if listed and calls and (calls is PLAIN or not template.takes.tools):
            conversation, listed = with_tools(conversation, listed, calls), ()
        spelled = (calls or PLAIN) if calls is PLAIN or not template.takes.calls else None
        conversation = fitted(conversation, template.takes, self._thoughts, spelled)

        continues = options.continue_final_message
        text = history = template.render(conversation, listed, continue_final_message=continues, **variables)
        if generates := options.add_generation_prompt and not continues:
            text = template.render(conversation, listed, add_generation_prompt=True, **variables)
        start = _start(self._thoughts, text, conversation[-1]["content"] if continues else "")
        separate = options.separate_reasoning and self.reasoning_parser is not None
        frame = self._frame(start, separate, calls if tools.schemas else None, tools)
        ids = self._tokenizer.encode_any(text, False) if counted else self._tokenizer.encode(text)
        if counted or not generates:
            return Prompt(ids, frame=frame)
        reusable = len(ids) - len(self._tokenizer.encode(text[len(history) :])) if text.startswith(history) else None
        return Prompt(ids, reusable, opens_turn=conversation[-1]["role"] == "user", frame=frame)

    def raw_frame(self, ids: list[int]) -> Frame:
        """For a prompt that came through no template, whose reply opens no thought of its own."""
        text = self._tokenizer.decode(ids) if self._thoughts else ""
        start: Start = "thought" if _start(self._thoughts, text, text) == "thought" else "answer"
        return self._frame(start, False, None, Tools())

    def _frame(self, start: Start, separate: bool, calls: CallFormat | None, tools: Tools) -> Frame:
        tokens = self._thought_tokens | (self._call_tokens if calls else {})
        hidden = tuple(text for text in tokens if text in self._tokenizer.special_tokens)
        return Frame(Dialect(self._thoughts, start, separate, calls, tools, hidden), tokens)

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        given, implied = options.chat_template_kwargs or {}, dict[str, Any]()
        if reserved := given.keys() & self._template.reserved:
            raise RequestError(f"chat_template_kwargs cannot set {shown(min(reserved))}; leave it out.")
        if effort := options.reasoning_effort:
            implied["reasoning_effort"] = dict(self._thoughts.efforts if self._thoughts else ()).get(effort, effort)
        # Clients know one name for the switch, whichever the template reads.
        on = next((given[name] for name in _SWITCHES if name in given), effort and effort != "none")
        if isinstance(on, bool):
            implied |= dict.fromkeys(self._switches, on)
        return {**self._defaults, **implied, **given}


def _markers(form: ThoughtFormat | CallFormat | None, added: dict[str, int]) -> dict[str, int]:
    written = str(astuple(replace(form, sign=""))) if form else ""
    return {text: token for text, token in added.items() if len(text) > 2 and text in written}


def _start(thoughts: ThoughtFormat | None, prompt: str, begun: str) -> Start:
    """Where a prompt ends. Only its end and the reply `begun` in it count, since a user may write markers too."""
    if not thoughts:
        return "answer"
    begun = begun.strip()
    before = prompt.rstrip().removesuffix(begun).rstrip()
    reply = (thoughts.opener if before.endswith(thoughts.opener) else "") + begun
    if reply.rfind(thoughts.opener) > reply.rfind(thoughts.closer):
        return "thought"
    past = thoughts.channels.body if thoughts.channels else thoughts.closer
    return "answer" if begun or before.endswith(past) else "open"
