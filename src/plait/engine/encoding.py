"""The arguments and the results of `encode`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from plait.config.spec import ModelSpec
from plait.config.task import allowed_dimensions
from plait.engine.calls import Inputs, given_inputs, is_list, numbered, refuse_unknown, replies_for
from plait.engine.intake import COMMON_KEYWORDS, CallOptions, Intake, parse_options
from plait.engine.reply import Reply
from plait.engine.results import Result
from plait.protocol.errors import RequestError, checked, shown
from plait.text.chat import Prompt
from plait.text.passages import Passage, tokenize_passages

_KEYWORDS = ("rid", *COMMON_KEYWORDS)


@dataclass(frozen=True)
class Encoding:
    replies: list[Reply]
    single: bool
    dimensions: int | None
    normalize: bool
    by_length: bool  # whether the order in which they run is free

    @property
    def queue(self) -> list[Reply]:
        """Neighbours of one length attend as one batch on a CPU."""
        return sorted(self.replies, key=lambda reply: -len(reply.request.prompt)) if self.by_length else self.replies

    def vectors(self) -> NDArray[np.float32]:
        rows = np.frombuffer(b"".join(reply.vector for reply in self.replies), np.float32)
        rows = rows.reshape(len(self.replies), -1 if self.replies else 0)[:, : self.dimensions]
        if not (finite := np.isfinite(rows).all(axis=1)).all():
            raise RequestError(f"Prompt {finite.argmin()} made the model overflow; use the dtype bfloat16 or float32.")
        return unit(rows) if self.normalize else rows

    def results(self) -> Result | list[Result]:
        results = [
            {"embedding": vector, "meta_info": _meta(reply)}
            for reply, vector in zip(self.replies, self.vectors().tolist(), strict=True)
        ]
        return results[0] if self.single else results


def unit(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))


def encode_call(intake: Intake, text: Any, ids: Any, dimensions: Any, keywords: Mapping[str, Any]) -> Encoding:
    refuse_unknown(keywords, (*_KEYWORDS, "input_embeds", "truncate"))
    spec, dimensions = intake.spec, _dimensions(intake.spec, dimensions)
    truncate = checked("truncate", keywords.get("truncate"), bool | None, RequestError)
    inputs = given_inputs(intake, text, ids, keywords.get("input_embeds"))
    if text is not None:
        truncate = intake.config.allow_auto_truncate or None if truncate is None else truncate
        inputs = Inputs(_text_prompts(intake, inputs.items, truncate), inputs.batch, lambda prompt: prompt)
    elif truncate:
        raise RequestError("truncate cuts text, and keeps its special tokens; cut ids and embeddings yourself.")

    def samples(item: Any, values: Mapping[str, Any]) -> list[Reply]:
        return [intake.pooled_reply(inputs.to_prompt(item), parse_options(CallOptions, values))]

    replies = replies_for(intake, inputs, {name: keywords.get(name) for name in _KEYWORDS}, samples)
    return Encoding(replies, not inputs.batch, dimensions, spec.pooling.normalize, by_length=not spec.causal)


def _text_prompts(intake: Intake, items: Sequence[Any], truncate: bool | None) -> list[Prompt]:
    spec, passages = intake.spec, list[Passage]()
    for index, item in enumerate(items):
        with numbered(index, len(items)):
            passages.append(_passage(item, spec.pooling.lower_case))
    trained, longest = spec.pooling.text_tokens, intake.longest_pooled
    cut_at = min(trained or longest, longest) if truncate else None if truncate is False else trained
    return tokenize_passages(intake.tokenizer, passages, cut_at, cut_any=bool(truncate), raw=spec.causal)


def _passage(item: Any, lower_case: bool) -> Passage:
    if isinstance(item, str):
        return item.lower() if lower_case else item
    if is_list(item) and len(item) == 2 and all(isinstance(text, str) for text in item):
        return (item[0].lower(), item[1].lower()) if lower_case else (item[0], item[1])
    raise RequestError(f"A prompt must be text or a pair of texts, not {shown(item)}; token ids go in input_ids.")


def _dimensions(spec: ModelSpec, given: Any) -> int | None:
    if given is None:
        return None
    if spec.task == "classify" or not (allowed := allowed_dimensions(spec.fields)):
        raise RequestError(
            "This model's config has neither is_matryoshka nor matryoshka_dimensions, so its vectors cannot be cut; "
            "leave out dimensions, or set one of them in json_model_override_args if it was trained for that."
        )
    pooling = spec.pooling
    width = pooling.dense[-1].outputs if pooling.dense else spec.hidden_size * len(pooling.modes)
    dimensions: int = checked("dimensions", given, Annotated[int, msgspec.Meta(ge=1, le=width)], RequestError)
    if isinstance(allowed, tuple) and dimensions not in allowed:
        raise RequestError(f"dimensions cannot be {dimensions}; this model was trained for {shown(list(allowed))}.")
    return dimensions


def _meta(reply: Reply) -> dict[str, Any]:
    return {
        "id": reply.name,
        "prompt_tokens": len(reply.request.prompt),
        "cached_tokens": reply.cached_tokens,
        "e2e_latency": reply.latency,
    }
