"""The request fields that completions and chat completions share: those served, and those refused."""

from collections.abc import Mapping
from typing import Any

import msgspec

from plait.protocol.errors import RequestError

Json = dict[str, Any]

_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop", "stop_regex", "stop_token_ids", "ignore_eos", "no_stop_trim", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
# Fields of OpenAI, SGLang and vLLM that would change the answer, so that ignoring them like unknown ones would
# mislead. Beside each are the values that ask for nothing, as null, false, "" and [] do.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "best_of": (1,),
    **dict.fromkeys(("tools", "functions", "web_search_options", "audio", "moderation", "verbosity", "suffix"), ()),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("reasoning_effort", "separate_reasoning", "thinking_budget", "thinking_token_budget"), ()),
    **dict.fromkeys(("prompt_logprobs", "return_token_ids", "return_tokens_as_token_ids", "return_hidden_states"), ()),
    **dict.fromkeys(("use_beam_search", "allowed_token_ids", "bad_words"), ()),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "lora_path"), ()),
    **dict.fromkeys(("chat_template", "documents", "truncate_prompt_tokens", "prompt_embeds"), ()),
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Delivery(msgspec.Struct, frozen=True):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    rid: str | None = None


def refuse_unsupported(body: Mapping[str, Any], of_this_route: Mapping[str, tuple[Any, ...]]) -> None:
    for name, harmless in {**UNSUPPORTED, **of_this_route}.items():
        value = body.get(name)
        if value is not False and value not in (None, "", [], *harmless):  # 0 and {} do ask for something
            raise RequestError(f"{name} is not supported; leave it out.")


def sampling_params(body: Mapping[str, Any], default_limit: int | None) -> Json:
    limits = (body.get("max_completion_tokens"), body.get("max_tokens"))
    limit = next((limit for limit in limits if limit is not None), default_limit)
    return {name: body[name] for name in _SAMPLING if name in body} | {"max_tokens": limit}


def request_keywords(body: Mapping[str, Any]) -> Json:
    return {name: body.get(name) for name in ("priority", "cache_salt")}
