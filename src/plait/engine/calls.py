"""The arguments of a call: one prompt or a batch, with options for all or for each."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from plait.engine.intake import MAX_NAME, CallOptions, Intake, parse_options
from plait.engine.quota import charge, within
from plait.engine.reply import Reply
from plait.engine.results import Call
from plait.protocol.errors import RequestError, checked, unknown_name, unwrapped
from plait.protocol.params import ALIASES, SamplingParams
from plait.text.chat import ChatOptions, Prompt
from plait.text.stops import Patience

TRAINERS_CALLS = (
    *(f"update_weights_from_{source}" for source in ("disk", "tensor", "distributed", "ipc")),
    *("init_weights_update_group", "release_memory_occupation", "resume_memory_occupation"),
)


def refuse_training(name: str) -> NoReturn:
    raise RequestError(f"{name} is not supported; to change weights or free memory, stop plait and start it again.")


class Inputs(NamedTuple):
    items: Sequence[Any]
    batch: bool  # whether they came as one
    to_prompt: Callable[[Any], Prompt]


def generate_call(intake: Intake, text: Any, ids: Any, params: Any, keywords: Mapping[str, Any], stream: bool) -> Call:
    refuse_unknown(keywords, (*CallOptions.__struct_fields__, "input_embeds"))
    return _call(intake, given_inputs(intake, text, ids, keywords.get("input_embeds")), params, {}, keywords, stream)


def chat_call(intake: Intake, messages: Any, params: Any, keywords: Mapping[str, Any], stream: bool) -> Call:
    refuse_unknown(keywords, CallOptions.__struct_fields__ + ChatOptions.__struct_fields__)
    options = parse_options(ChatOptions, keywords)
    batch = is_list(messages) and bool(messages) and is_list(messages[0])
    inputs = Inputs(messages if batch else [messages], batch, lambda item: intake.chat.prompt(item, options))
    return _call(intake, inputs, params, intake.spec.sampling_defaults, keywords, stream)


def _call(
    intake: Intake, inputs: Inputs, params: Any, defaults: Mapping[str, Any], keywords: Mapping[str, Any], stream: bool
) -> Call:
    stream = bool(checked("stream", stream, bool | int | None, RequestError))
    defaults, patience, parsed = {**defaults, **intake.preferred}, Patience(), dict[int, SamplingParams]()

    def samples(item: Any, values: Mapping[str, Any]) -> list[Reply]:
        if id(own := values["sampling_params"]) not in parsed:  # a batch's prompts mostly share theirs
            parsed[id(own)] = SamplingParams.parse(own, defaults)
        options = parse_options(CallOptions, values)
        return intake.replies(inputs.to_prompt(item), parsed[id(own)], options, stream, patience)

    replies = replies_for(intake, inputs, {**keywords, "sampling_params": params}, samples)
    return Call(replies, single=not inputs.batch and len(replies) == 1)


def given_inputs(intake: Intake, text: Any, ids: Any, embeds: Any) -> Inputs:
    if (text is None) == (ids is None and embeds is None):
        raise RequestError("Give either a prompt of text or input_ids (or input_embeds), and not both.")
    if text is not None:
        batch = is_list(text := unwrapped(text))
        inputs = Inputs(text if batch else [text], batch, intake.text_prompt)
    elif embeds is None:
        batch = _is_nested(ids, 2)
        inputs = Inputs(list(ids) if batch else [ids], batch, intake.ids_prompt)
    else:
        batch = _is_nested(embeds, 3)
        pairs = list(zip(embeds, _for_each("input_ids", ids, len(embeds)), strict=True)) if batch else [(embeds, ids)]
        inputs = Inputs(pairs, batch, lambda pair: intake.embeds_prompt(*pair))
    if intake.quota:
        within(len(inputs.items), "samples", intake.quota)  # before any of them is tokenized
    return inputs


def replies_for(
    intake: Intake, inputs: Inputs, given: Mapping[str, Any], samples: Callable[[Any, Mapping[str, Any]], list[Reply]]
) -> list[Reply]:
    """`samples` makes those of an item, with its own options."""
    count, names = len(inputs.items), (*CallOptions.__struct_fields__, "sampling_params")
    columns = {name: _for_each(name, given.get(name), count) for name in names}
    if inputs.batch and isinstance(rid := given.get("rid"), str):
        columns["rid"] = [f"{rid[: MAX_NAME + 1]}_{index}" for index in range(count)]
    replies, spent = list[Reply](), Counter[str]()
    for index, item in enumerate(inputs.items):
        with numbered(index, count):
            replies += samples(item, {name: column[index] for name, column in columns.items()})
        if intake.quota:
            charge(spent, replies[-1].request, intake.quota)
    return replies


@contextmanager
def numbered(index: int, prompts: int) -> Iterator[None]:
    """Says which of a batch's prompts an error is about."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Prompt {index}: {error}" if prompts > 1 else str(error)) from None


def _for_each(name: str, value: Any, prompts: int) -> Sequence[Any]:
    value = unwrapped(value)
    if not is_list(value) or (name == "token_ids_logprob" and all(isinstance(unwrapped(x), int) for x in value[:1])):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"{name} has {len(value)} entries for {prompts} prompts; give one for all or one for each.")
    return list(value)


def refuse_unknown(keywords: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name, value in keywords.items():
        idle = value is None or (isinstance(value, bool | str | list | dict) and not value)  # as scripts send them
        if name not in known and not idle:
            if name in SamplingParams.__struct_fields__ or name in ALIASES:
                raise RequestError(f"{name} is a sampling parameter; put it inside sampling_params.")
            raise RequestError(unknown_name("argument", name, known))


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_nested(value: Any, levels: int) -> bool:
    """Of lists, arrays or tensors, by their first entries alone, since converting all of a huge one is slow."""
    if getattr(value, "ndim", 0) >= levels:
        return True
    ragged = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    listed = ragged or isinstance(value, list | tuple | range | array)
    return listed and _is_nested(next(iter(value), None), levels - 1)
