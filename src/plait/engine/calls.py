"""The arguments of `generate` and `chat`: one prompt or a batch, with options for all or for each."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait.engine.intake import CallOptions, Intake, parse_options
from plait.engine.quota import charge
from plait.engine.reply import Reply, Update
from plait.engine.results import Result, partial_result, whole_result
from plait.protocol.errors import RequestError, unknown_name, unwrapped
from plait.protocol.params import ALIASES, SamplingParams
from plait.text.chat import ChatOptions, Prompt


@dataclass(frozen=True)
class Call:
    replies: list[Reply]
    single: bool  # it is answered by one result and not by a list

    def results(self) -> Result | list[Result]:
        return whole_result(self.replies[0]) if self.single else [whole_result(reply) for reply in self.replies]

    def streamed(self, update: Update, incremental: bool) -> Result:
        result = (
            partial_result(update.reply, update.text, update.first_token) if incremental else whole_result(update.reply)
        )
        return result if self.single else {**result, "index": update.index}


def generate_call(intake: Intake, text: Any, ids: Any, params: Any, keywords: Mapping[str, Any], stream: bool) -> Call:
    _refuse_unknown(keywords, CallOptions.__struct_fields__)
    if (text is None) == (ids is None):
        raise RequestError("Give either a prompt of text or input_ids, and not both.")
    if ids is None:
        text = unwrapped(text)
        batch = _is_list(text)
        return _call(intake, intake.text_prompt, text if batch else [text], batch, params, {}, keywords, stream)
    ids = unwrapped(ids)
    batch = _is_list(ids) and bool(ids) and _is_list(unwrapped(ids[0]))
    return _call(intake, intake.ids_prompt, ids if batch else [ids], batch, params, {}, keywords, stream)


def chat_call(intake: Intake, messages: Any, params: Any, keywords: Mapping[str, Any], stream: bool) -> Call:
    _refuse_unknown(keywords, CallOptions.__struct_fields__ + ChatOptions.__struct_fields__)
    options = parse_options(ChatOptions, keywords)
    batch = _is_list(messages) and bool(messages) and _is_list(messages[0])
    items, defaults = messages if batch else [messages], intake.spec.sampling_defaults
    return _call(
        intake, lambda item: intake.chat_prompt(item, options), items, batch, params, defaults, keywords, stream
    )


def _call(
    intake: Intake,
    to_prompt: Callable[[Any], Prompt],
    items: Sequence[Any],
    batch: bool,
    params: Any,
    defaults: Mapping[str, Any],
    keywords: Mapping[str, Any],
    stream: bool,
) -> Call:
    given = {name: keywords.get(name) for name in CallOptions.__struct_fields__} | {"sampling_params": params}
    columns = {name: _for_each(name, value, len(items)) for name, value in given.items()}
    if batch and isinstance(given["rid"], str):
        columns["rid"] = [f"{given['rid']}_{index}" for index in range(len(items))]
    replies, spent = [], Counter[str]()
    for index, item in enumerate(items):
        values = {name: column[index] for name, column in columns.items()}
        try:
            own = SamplingParams.parse(values["sampling_params"], defaults)
            replies += intake.replies(to_prompt(item), own, parse_options(CallOptions, values), stream)
        except RequestError as error:
            raise RequestError(f"Prompt {index}: {error}" if len(items) > 1 else str(error)) from None
        if intake.quota:
            charge(spent, replies[-1].request, intake.quota)
    return Call(replies, single=not batch and len(replies) == 1)


def _for_each(name: str, value: Any, prompts: int) -> Sequence[Any]:
    value = unwrapped(value)
    one_list = name == "token_ids_logprob" and _is_list(value) and all(isinstance(unwrapped(x), int) for x in value)
    if one_list or not _is_list(value):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"{name} has {len(value)} entries for {prompts} prompts; give one for all or one for each.")
    return list(value)


def _refuse_unknown(keywords: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name, value in keywords.items():
        if name not in known and value is not None:
            if name in SamplingParams.__struct_fields__ or name in ALIASES:
                raise RequestError(f"{name} is a sampling parameter; put it inside sampling_params.")
            raise RequestError(unknown_name("argument", name, known))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
