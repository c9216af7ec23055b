"""The arguments of `generate` and `chat`: one prompt or a batch, with options for all or for each."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from plait.engine.embeds import embeds_prompt, is_batch
from plait.engine.intake import CallOptions, Intake, parse_options
from plait.engine.quota import charge
from plait.engine.results import Call
from plait.protocol.errors import RequestError, unknown_name, unwrapped
from plait.protocol.params import ALIASES, SamplingParams
from plait.text.chat import ChatOptions, Prompt
from plait.text.stops import Patience

TRAINERS_CALLS = (
    *(f"update_weights_from_{source}" for source in ("disk", "tensor", "distributed", "ipc")),
    *("init_weights_update_group", "release_memory_occupation", "resume_memory_occupation"),
)


def refuse_training(name: str) -> NoReturn:
    raise RequestError(f"{name} is not supported; to change weights or free memory, stop plait and start it again.")


def generate_call(intake: Intake, text: Any, ids: Any, params: Any, keywords: Mapping[str, Any], stream: bool) -> Call:
    refuse_unknown(keywords, (*CallOptions.__struct_fields__, "input_embeds"))
    embeds = keywords.get("input_embeds")
    if (text is None) == (ids is None and embeds is None):
        raise RequestError("Give either a prompt of text or input_ids (or input_embeds), and not both.")
    if text is None:
        return _call(intake, *given_prompts(intake, ids, embeds), params, {}, keywords, stream)
    batch = is_list(text := unwrapped(text))
    return _call(intake, intake.text_prompt, text if batch else [text], batch, params, {}, keywords, stream)


def given_prompts(intake: Intake, ids: Any, embeds: Any) -> tuple[Callable[[Any], Prompt], Sequence[Any], bool]:
    """For ids, embeddings or both: what makes a prompt of an item, the items, and whether they came as a batch."""
    ids = unwrapped(ids)
    if embeds is None:
        batch = is_list(ids) and bool(ids) and is_list(unwrapped(ids[0]))
        return intake.ids_prompt, ids if batch else [ids], batch

    def to_prompt(item: tuple[Any, Any]) -> Prompt:
        return embeds_prompt(intake.spec, item[0], None if ids is None else intake.ids_prompt(item[1]).ids)

    if not is_batch(embeds):
        return to_prompt, [(embeds, ids)], False
    return to_prompt, list(zip(embeds, _for_each("input_ids", ids, len(embeds)), strict=True)), True


def chat_call(intake: Intake, messages: Any, params: Any, keywords: Mapping[str, Any], stream: bool) -> Call:
    refuse_unknown(keywords, CallOptions.__struct_fields__ + ChatOptions.__struct_fields__)
    options = parse_options(ChatOptions, keywords)
    batch = is_list(messages) and bool(messages) and is_list(messages[0])
    items, defaults = messages if batch else [messages], intake.spec.sampling_defaults
    return _call(
        intake, lambda item: intake.chat.prompt(item, options), items, batch, params, defaults, keywords, stream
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
    replies, spent, defaults, patience = [], Counter[str](), {**defaults, **intake.preferred}, Patience()
    for index, (item, values) in enumerate(zip(items, options_for_each(given, len(items), batch), strict=True)):
        with numbered(index, len(items)):
            own = SamplingParams.parse(values["sampling_params"], defaults)
            replies += intake.replies(to_prompt(item), own, parse_options(CallOptions, values), stream, patience)
        if intake.quota:
            charge(spent, replies[-1].request, intake.quota)
    return Call(replies, single=not batch and len(replies) == 1)


@contextmanager
def numbered(index: int, prompts: int) -> Iterator[None]:
    """Says which of a batch's prompts an error is about."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Prompt {index}: {error}" if prompts > 1 else str(error)) from None


def options_for_each(given: Mapping[str, Any], prompts: int, batch: bool) -> Iterator[dict[str, Any]]:
    columns = {name: _for_each(name, value, prompts) for name, value in given.items()}
    if batch and isinstance(given["rid"], str):
        columns["rid"] = [f"{given['rid']}_{index}" for index in range(prompts)]
    return ({name: column[index] for name, column in columns.items()} for index in range(prompts))


def _for_each(name: str, value: Any, prompts: int) -> Sequence[Any]:
    value = unwrapped(value)
    one_list = name == "token_ids_logprob" and is_list(value) and all(isinstance(unwrapped(x), int) for x in value)
    if one_list or not is_list(value):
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
