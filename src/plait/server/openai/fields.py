"""The request fields that OpenAI's routes share: those served, and those refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from plait.engine.intake import Intake
from plait.protocol.errors import RequestError, checked, shown
from plait.protocol.params import GRAMMARS
from plait.server.http import Json

SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "thinking_budget", "thinking_token_budget"),
    *("stop", "stop_regex", "stop_token_ids", "ignore_eos", "no_stop_trim", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
# Fields of OpenAI, SGLang and vLLM that would change the answer, so that ignoring them like unknown ones would
# mislead. Beside each are the values that ask for nothing, as null, false, "" and [] do.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "best_of": (1,),
    "verbosity": ("medium",),
    "custom_params": ({},),
    **dict.fromkeys(("functions", "web_search_options", "audio", "moderation", "suffix"), ()),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_hidden_states", "guided_whitespace_pattern"), ()),
    **dict.fromkeys(("use_beam_search", "allowed_token_ids", "bad_words"), ()),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "lora_path"), ()),
    **dict.fromkeys(("chat_template", "documents", "truncate_prompt_tokens", "prompt_embeds"), ()),
}
_VLLM_GRAMMARS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "ebnf"}
_ANY_OBJECT = {"type": "object"}


def refuse_unsupported(body: Mapping[str, Any], of_this_route: Mapping[str, tuple[Any, ...]]) -> None:
    for name, harmless in {**UNSUPPORTED, **of_this_route}.items():
        if _asks(value := body.get(name)) and value not in harmless:
            raise RequestError(f"{name} is not supported; leave it out.")


def sampling_params(intake: Intake, body: Mapping[str, Any], default_limit: int | None) -> Json:
    limits = (body.get("max_completion_tokens"), body.get("max_tokens"), intake.preferred.get("max_new_tokens"))
    limit = next((limit for limit in limits if limit is not None), default_limit)
    constraints = [(field, name, value) for field, name, value in _constraints(body) if _asks(value)]
    if len(constraints) > 1:
        raise RequestError(f"The request has both {constraints[0][0]} and {constraints[1][0]}; give one constraint.")
    params = {name: body[name] for name in ("n", *SAMPLING) if name in body} | {"max_tokens": limit}
    return params | {name: value for _, name, value in constraints}


def texts_or_ids(given: str | list[Any]) -> tuple[list[Any] | None, list[Any] | None]:
    """A prompt or an input is a string, token ids, or a list of either kind. The other of the two is None."""
    items = [given] if isinstance(given, str) else given
    return (items, None) if isinstance(items[0], str) else (None, items)


def _asks(value: Any) -> bool:
    return value is not False and value not in (None, "", [])  # 0 and {} do


def _constraints(body: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each field that can hold one, its sampling parameter and its value."""
    yield from ((name, name, body.get(name)) for name in GRAMMARS if name != "choice")
    yield from ((f"guided_{key}", name, body.get(f"guided_{key}")) for key, name in _VLLM_GRAMMARS.items())
    outputs = checked("structured_outputs", body.get("structured_outputs") or {}, Json, RequestError)
    for key, value in outputs.items():
        if key == "json_object":
            yield "structured_outputs", "json_schema", _ANY_OBJECT if value else None
        elif key in _VLLM_GRAMMARS or key == "structural_tag":
            yield f"structured_outputs.{key}", _VLLM_GRAMMARS.get(key, key), value
        elif _asks(value):
            raise RequestError(f"{shown(key)} in structured_outputs is not supported; leave it out.")
    match body.get("response_format") or None:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            yield "response_format", "json_schema", _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            yield "response_format", "json_schema", schema
        case {"type": "structural_tag"} as tag:
            yield "response_format", "structural_tag", tag
        case other:
            raise RequestError(
                f"response_format cannot be {shown(other)}; "
                "use the type text, json_object, structural_tag, or json_schema with json_schema.schema."
            )
