"""Checks what users ask for and turns it into requests. Nothing unchecked reaches the scheduler."""

import random
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from operator import length_hint
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from plait.config.engine import EngineConfig, json_option
from plait.config.spec import ModelSpec
from plait.engine.message import Message
from plait.engine.quota import Quota
from plait.engine.reply import Reply
from plait.protocol.errors import ConfigError, RequestError, checked, shown, valid_unicode
from plait.protocol.limits import Limits
from plait.protocol.params import ALIASES, GRAMMARS, SamplingParams
from plait.protocol.request import Budget, LogprobOptions, Request
from plait.text.chat import Chat, Prompt
from plait.text.dialects.frame import Frame
from plait.text.grammar import answer_rule, checked_size
from plait.text.stops import Patience, StopFinder, compile_stop
from plait.text.tokenizer import Tokenizer

MAX_LOGPROBS = 1024  # alternatives at one position
MAX_NAME = 1024  # characters
COMMON_KEYWORDS = ("priority", "cache_salt")  # which every kind of call takes
_LARGEST_EMBED = 65504  # that float16 holds
_FAR_TOO_MANY = 1 << 20  # ids past the context, which are refused before they are read
_SEED_STEP = 0x9E3779B97F4A7C15  # between a request's samples; far from any seed that a user would pick next
_METERED_INTERVAL = 16  # tokens between a server's reports on a request that does not stream
_NO_TOKENS = SamplingParams(max_new_tokens=0)
_fields = cache(msgspec.structs.fields)

Options = TypeVar("Options", bound=msgspec.Struct)


class CallOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The keywords of `generate`, for one prompt."""

    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    token_ids_logprob: Annotated[tuple[int, ...], Meta(max_length=MAX_LOGPROBS)] = ()
    return_text_in_logprobs: bool = False
    rid: Annotated[str, Meta(max_length=MAX_NAME)] | None = None
    priority: Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)] = 0
    cache_salt: Annotated[str, Meta(max_length=MAX_NAME)] = ""


def parse_options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """The keys that `kind` knows, checked. None means the default."""
    values = {}
    for field in _fields(kind):
        if (value := given.get(field.name)) is not None:
            value = valid_unicode(field.name, value) if isinstance(value, str) else value
            values[field.name] = checked(field.name, value, field.type, RequestError)
        elif field.required:
            raise RequestError(f"The request has no {field.name}; add it.")
    return kind(**values)


def preferred_params(config: EngineConfig) -> dict[str, Any]:
    given = json_option("preferred_sampling_params", config.preferred_sampling_params)
    try:
        params = SamplingParams.parse(given)
    except RequestError as error:
        raise ConfigError(f"preferred_sampling_params cannot be used: {error}") from None
    return {name: getattr(params, name) for name in (ALIASES.get(key, key) for key in given if given[key] is not None)}


class Intake:
    def __init__(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        limits: Limits,
        text: tuple[Tokenizer, Chat] | None,
        keys: Iterator[int],
        quota: Quota | None = None,
    ) -> None:
        """A server has a `quota`."""
        self.config, self.spec, self.limits, self.keys, self.quota = config, spec, limits, keys, quota
        self.preferred = preferred_params(config)
        self._text, self.optional_tokenizer = text, text[0] if text else None
        ends = (*spec.eos_token_ids, text[0].eos_id if text else None)
        self.ends = frozenset(token for token in ends if token is not None and 0 <= token < spec.vocab_size)
        self._known_ids: Any = list[Annotated[int, Meta(ge=0, lt=spec.vocab_size)]]
        self._seeds = random.SystemRandom() if config.random_seed is None else random.Random(config.random_seed)

    def plain(self) -> "Intake":
        """For the engine's own requests, which no preferred parameter or truncation may change."""
        config = msgspec.structs.replace(
            self.config, preferred_sampling_params={}, allow_auto_truncate=False, random_seed=None
        )
        return Intake(config, self.spec, self.limits, self._text, self.keys, self.quota)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._with_text()[0]

    @property
    def chat(self) -> Chat:
        return self._with_text()[1]

    @cached_property
    def known_tokens(self) -> int:
        """The model's or the tokenizer's, whichever has more."""
        return max(self.spec.vocab_size, int(self.tokenizer.backend.get_vocab_size()))

    def _with_text(self) -> tuple[Tokenizer, Chat]:
        if self._text is None:
            raise RequestError(
                "This engine has no tokenizer (skip_tokenizer_init is set, or the dummy model has none); "
                "send and ask for token ids only."
            )
        return self._text

    def text_prompt(self, text: Any) -> Prompt:
        if not isinstance(text, str):
            raise RequestError(f"A prompt must be text, not {shown(text)}; token ids go in input_ids.")
        return Prompt(self.tokenizer.encode_raw(text))

    def ids_prompt(self, ids: Any) -> Prompt:
        if not self.config.allow_auto_truncate:
            self._refuse_unread("input_ids", ids, self.spec.context_length + _FAR_TOO_MANY)
        return Prompt(checked("A prompt of token ids", ids, list[int], RequestError))

    def embeds_prompt(self, embeds: Any, given_ids: Any) -> Prompt:
        """The ids serve whatever reads tokens and not their embeddings. Without them, zeros stand in."""
        spec, ids = self.spec, None if given_ids is None else self.ids_prompt(given_ids).ids
        self._refuse_unread("input_embeds", embeds, spec.context_length)
        if (rows := _matrix(embeds)) is None or rows.shape[1] != spec.hidden_size:
            given = shown(embeds) if rows is None else f"of shape {rows.shape}"
            raise RequestError(
                f"input_embeds must have a row of {spec.hidden_size} numbers for each token, not {given}."
            )
        if not (np.abs(rows) <= _LARGEST_EMBED).all():
            raise RequestError(f"input_embeds holds NaN, or a number beyond {_LARGEST_EMBED}; send finite embeddings.")
        if ids is None and spec.reads_ids:
            raise RequestError(
                "This model reads a token's id as well as its embedding; give input_ids with input_embeds."
            )
        if ids is not None and len(ids) != len(rows):
            raise RequestError(f"input_embeds has {len(rows)} rows for {len(ids)} input_ids; give one for each.")
        return Prompt(ids or [0] * len(rows), embeds=rows.astype(np.float32).tobytes(), has_ids=ids is not None)

    def _refuse_unread(self, name: str, tokens: Any, most: int) -> None:
        count = (tokens.stop - tokens.start) // tokens.step if isinstance(tokens, range) else length_hint(tokens)
        if count > most:
            raise RequestError(
                f"This model's maximum context length is {self.spec.context_length} tokens, but {name} has {count}; "
                "shorten it."
            )

    def replies(
        self,
        prompt: Prompt,
        params: SamplingParams,
        options: CallOptions,
        stream: bool,
        patience: Patience | None = None,
    ) -> list[Reply]:
        """One for each of the prompt's samples, with its request not yet submitted."""
        if self.spec.task != "generate":
            task = "embeddings" if self.spec.task == "embed" else "classifying"
            raise RequestError(f"This model is loaded for {task} and predicts no tokens; use encode or rerank.")
        if not prompt.has_ids and (params.repetition_penalty != 1 or options.logprob_start_len >= 0):
            raise RequestError("repetition_penalty and logprob_start_len read the prompt's ids; give input_ids too.")
        if self.config.allow_auto_truncate and prompt.embeds is None:
            prompt, params = self._truncated(prompt, params)
        max_tokens = self._max_tokens(len(prompt.ids), params)
        if self.quota and options.return_logprob and params.max_new_tokens is None:  # a limit that nobody asked for
            each = params.n * (1 + options.top_logprobs_num + len(options.token_ids_logprob))
            max_tokens = min(max_tokens, max(self.quota["log-probabilities"] // each - len(prompt.ids), 1))
        self._check_ids("The prompt", prompt.ids)
        self._check_ids("logit_bias", list(params.logit_bias))
        self._check_ids("stop_token_ids", params.stop_token_ids)
        patterns = [compile_stop(pattern) for pattern in params.stop_regex]
        searched = bool(params.stop or patterns)
        tokenizer = self.tokenizer if searched or options.return_text_in_logprobs else self.optional_tokenizer
        frame = prompt.frame
        if params.grammars or params.thinking_budget is not None:
            frame = frame or self.chat.raw_frame(prompt.ids)
        grammar = self._grammar(frame, params) if frame else None
        template = Request(
            key=0,
            prompt=prompt.ids,
            # What the step loop has no use for stays here, also because it may not survive serialization.
            params=msgspec.structs.replace(
                params,
                stop=(),
                stop_regex=(),
                **dict.fromkeys(GRAMMARS),
                max_new_tokens=max_tokens,
                top_k=min(params.top_k, self.spec.vocab_size),
            ),
            max_tokens=max_tokens,
            stop_ids=self._stop_ids(params) | (frozenset() if params.ignore_eos and not grammar else self.ends),
            logprobs=self._logprob_options(len(prompt.ids), options),
            namespace=options.cache_salt,
            reusable=prompt.reusable,
            opens_turn=prompt.opens_turn,
            embeds=prompt.embeds,
            priority=self._priority(options),
            incremental=stream or searched or self.quota is not None,
            streamed=stream,
            interval=self.config.stream_interval if stream else 1 if searched else _METERED_INTERVAL,
            grammar=grammar,
            budget=self._budget(frame, params.thinking_budget) if frame else None,
        )
        seed = self._seeds.getrandbits(64) if params.sampling_seed is None else params.sampling_seed
        rid, replies = options.rid or uuid.uuid4().hex, []
        for sample in range(params.n):
            request = msgspec.structs.replace(template, key=next(self.keys), seed=(seed + sample * _SEED_STEP) % 2**64)
            name = rid if params.n == 1 else f"{rid}_{sample}"
            stops = StopFinder(params.stop, patterns, params.no_stop_trim, patience) if searched else None
            message = Message(prompt.frame, bool(params.grammars)) if prompt.frame else None
            replies.append(Reply(request, name, tokenizer, stops, options.return_text_in_logprobs, message))
        return replies

    @property
    def longest_pooled(self) -> int:
        limits = self.limits
        return limits.request_tokens if self.spec.pools_in_chunks else min(limits.request_tokens, limits.step_tokens)

    def pooled_reply(self, prompt: Prompt, options: CallOptions) -> Reply:
        length, longest = len(prompt.ids), self.longest_pooled
        if length > longest:
            limited = "max_total_tokens" if longest == self.limits.request_tokens else "chunked_prefill_size"
            other = "" if longest == self.spec.context_length else f", or raise {limited}"
            raise RequestError(
                f"The maximum context length is {longest} tokens, but the prompt has {length}; "
                f"shorten it, or give truncate=True with text{other}."
            )
        self._check_ids("The prompt", prompt.ids)
        request = Request(
            key=next(self.keys),
            prompt=prompt.ids,
            params=_NO_TOKENS,
            max_tokens=self._max_tokens(length, _NO_TOKENS),
            namespace=options.cache_salt,
            whole=not self.spec.pools_in_chunks,
            pooled=True,
            second_text=prompt.second_text,
            embeds=prompt.embeds,
            priority=self._priority(options),
        )
        return Reply(request, options.rid or uuid.uuid4().hex, None)

    def _priority(self, options: CallOptions) -> int:
        return -options.priority if self.config.schedule_low_priority_values_first else options.priority

    def _grammar(self, frame: Frame, params: SamplingParams) -> str | None:
        if (grammar := frame.grammar(answer_rule(params, self.tokenizer.markers))) is None:
            return None
        if not self.ends:
            raise RequestError("This model names no end token, so no grammar could end; set its eos_token_id.")
        return checked_size(grammar)

    def _budget(self, frame: Frame, tokens: int | None) -> Budget | None:
        if tokens is None:
            return None
        if frame.thought is None:
            raise RequestError("plait knows of no thoughts in this model's replies; leave out the thinking budget.")
        opener, closer, inside = frame.thought
        return Budget(tokens, opener.encode(), closer.encode(), tuple(self.tokenizer.encode(closer)), inside)

    def _truncated(self, prompt: Prompt, params: SamplingParams) -> tuple[Prompt, SamplingParams]:
        """The output gives way first, down to one token, and then the prompt's end."""
        if len(prompt.ids) >= (longest := self.limits.request_tokens):
            prompt = replace(prompt, ids=prompt.ids[: longest - 1], reusable=None)
        room, wanted = longest - len(prompt.ids), params.max_new_tokens
        most, least = min(room, room if wanted is None else wanted), min(room, params.min_new_tokens)
        return prompt, msgspec.structs.replace(params, max_new_tokens=most, min_new_tokens=least)

    def _max_tokens(self, prompt: int, params: SamplingParams) -> int:
        if prompt == 0:
            raise RequestError("The prompt has no tokens; give at least one.")
        wanted = params.max_new_tokens
        output = max(params.min_new_tokens, 1) if wanted is None else wanted
        if params.min_new_tokens > output:
            raise RequestError(f"min_new_tokens ({params.min_new_tokens}) must not exceed max_new_tokens ({wanted}).")
        asked = f"the request needs {prompt + output} ({prompt} in the prompt and {output} for the output)"
        if prompt + output > self.spec.context_length:
            raise RequestError(
                f"This model's maximum context length is {self.spec.context_length} tokens, but {asked}; "
                "shorten the prompt or ask for fewer tokens."
            )
        if prompt + output > self.limits.request_tokens:
            raise RequestError(
                f"With this engine's memory the maximum context length is {self.limits.request_tokens} tokens, but "
                f"{asked}; shorten it, or raise max_total_tokens or mem_fraction_static."
            )
        return self.limits.request_tokens - prompt if wanted is None else wanted

    def _check_ids(self, what: str, ids: Sequence[int]) -> None:
        size = self.spec.vocab_size
        try:
            msgspec.convert(ids, self._known_ids)  # far quicker than min and max
        except msgspec.ValidationError:
            outside = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(
                f"{what} holds the token id {shown(outside)}, outside the vocabulary; use ids from 0 to {size - 1}."
            ) from None

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        ids = set(params.stop_token_ids)
        if params.stop and params.skip_special_tokens:  # these would never show in the text
            named = map(self.tokenizer.special_tokens.get, params.stop)
            ids |= {token for token in named if token is not None and token < self.spec.vocab_size}
        return frozenset(ids)

    def _logprob_options(self, prompt: int, options: CallOptions) -> LogprobOptions | None:
        if not options.return_logprob:
            return None
        start, top = options.logprob_start_len, options.top_logprobs_num
        self._check_ids("token_ids_logprob", options.token_ids_logprob)
        if top > self.spec.vocab_size:
            raise RequestError(f"top_logprobs_num cannot be {top}; the vocabulary has {self.spec.vocab_size} tokens.")
        if start > prompt:
            raise RequestError(f"logprob_start_len cannot be {shown(start)}; the prompt has {prompt} tokens.")
        return LogprobOptions(top, options.token_ids_logprob, start if 0 <= start < prompt else None)


def _matrix(embeds: Any) -> NDArray[Any] | None:
    try:
        rows = np.asarray(embeds.detach().float().cpu() if hasattr(embeds, "detach") else embeds)
    except (TypeError, ValueError, RuntimeError, MemoryError):
        return None
    return rows if rows.ndim == 2 and rows.dtype.kind in "fiu" else None
