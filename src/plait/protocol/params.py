"""How a request chooses its tokens and when it stops."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from plait.protocol.errors import RequestError, checked, shown, unknown_name

MAX_SAMPLES = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
GREEDY_BELOW = 1e-6

_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOPS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
ALIASES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "include_stop_str_in_output": "no_stop_trim",
    "thinking_token_budget": "thinking_budget",
}
GRAMMARS = ("json_schema", "regex", "ebnf", "choice", "structural_tag")


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    max_new_tokens: Annotated[int, Meta(ge=0)] | None = 128  # None: as many as fit
    min_new_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    stop: _Stops = ()
    stop_regex: _Stops = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    sampling_seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: dict[int, float] = msgspec.field(default_factory=dict)
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    choice: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    structural_tag: str | dict[str, Any] | None = None
    thinking_budget: Annotated[int, Meta(ge=0, lt=2**31)] | None = None

    @property
    def grammars(self) -> list[str]:
        return [name for name in GRAMMARS if getattr(self, name) is not None]

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1

    @property
    def filtered(self) -> bool:
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalized(self) -> bool:
        return self.frequency_penalty != 0 or self.presence_penalty != 0 or self.repetition_penalty != 1

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, defaults: Mapping[str, Any] | None = None) -> Self:
        """Checks a user's dictionary. `defaults` fills what it leaves out or sets to None."""
        if not isinstance(given, Mapping | None):
            raise RequestError(f"sampling_params must be a dictionary, not {shown(given)}.")
        values: dict[str, Any] = {}
        for key, value in (given or {}).items():
            name = ALIASES.get(key, key)
            if name in GRAMMARS and isinstance(value, str) and not value:
                continue
            if name not in _TYPES:
                if value is not None:
                    raise RequestError(unknown_name("sampling parameter", key, [*_TYPES, *ALIASES]))
            elif value is not None:
                value = _checked(key, name, value)
                if values.get(name) not in (None, value):
                    raise RequestError(f"{name} was given under two names with different values; give it once.")
                values[name] = value
            elif name == "max_new_tokens":
                values.setdefault(name, None)
        params = cls(**{**(defaults or {}), **values})
        if "min_new_tokens" not in values and params.max_new_tokens is not None:  # a default gives way
            params = msgspec.structs.replace(params, min_new_tokens=min(params.min_new_tokens, params.max_new_tokens))
        if len(params.grammars) > 1:
            raise RequestError(f"The request has both {' and '.join(params.grammars[:2])}; give one constraint.")
        return params


_TYPES = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}


def _checked(key: str, name: str, value: Any) -> Any:
    if name in ("stop", "stop_regex") and isinstance(value, str):
        value = [value] if value else []
    # Not strict for logit_bias, whose keys are strings in JSON and integers in Python.
    value = checked(key, value, _TYPES[name], RequestError, strict=name != "logit_bias")
    if name == "logit_bias" and any(math.isnan(bias) or bias == math.inf for bias in value.values()):
        raise RequestError("logit_bias holds NaN or infinity; use a large finite bias to force a token.")
    return value
