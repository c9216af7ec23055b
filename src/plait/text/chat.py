"""Conversations to prompts, through the model's chat template, which runs in Jinja's sandbox."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from plait.protocol.errors import RequestError, shown
from plait.text.tokenizer import Tokenizer


class ChatOptions(msgspec.Struct, frozen=True):
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    reusable: int | None = None  # tokens before the generation suffix, which the next turn will repeat
    opens_turn: bool | None = None  # whether it ends in a user's message
    second_text: int | None = None  # where that begins, in a pair
    embeds: bytes | None = None  # in place of the ids' embeddings
    has_ids: bool = True  # False if `ids` only stand in beside those


def render_chat(tokenizer: Tokenizer, messages: Any, options: ChatOptions) -> Prompt:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a list of at least one message, not {shown(messages)}.")
    if not tokenizer.published.chat_template:
        raise RequestError(
            "This model has no chat template; send a plain prompt (generate, /v1/completions or --raw) instead."
        )
    apply, variables = tokenizer.published.apply_chat_template, options.chat_template_kwargs or {}
    if reserved := variables.keys() & (inspect.signature(apply).parameters.keys() - {"documents"}):
        raise RequestError(f"chat_template_kwargs cannot set {shown(min(reserved))}; leave it out.")
    conversation = [_plain_message(message) for message in messages]

    def render(**arguments: bool) -> str:
        try:
            return str(apply(conversation, tools=options.tools or None, tokenize=False, **arguments, **variables))
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The model's chat template refused these messages: {str(error)[:500]}") from None

    if options.continue_final_message or not options.add_generation_prompt:
        return Prompt(tokenizer.encode(render(continue_final_message=options.continue_final_message)))
    text, history = render(add_generation_prompt=True), render()
    ids = tokenizer.encode(text)
    reusable = len(ids) - len(tokenizer.encode(text[len(history) :])) if text.startswith(history) else None
    return Prompt(ids, reusable, opens_turn=conversation[-1]["role"] == "user")


def _plain_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"Each message needs a role and content, but one is {shown(message)}.")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    elif not isinstance(content, str | None):
        raise RequestError(f"A message's content must be text or a list of text parts, not {shown(content)}.")
    given = {
        key: value for key, value in message.items() if value is not None and (not isinstance(value, list) or value)
    }
    return {**given, "role": "system" if message["role"] == "developer" else message["role"], "content": content or ""}


def _text_of(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise RequestError(f"Only text is served, but a message holds {shown(part)}; send parts of type 'text'.")
    return str(part["text"])
