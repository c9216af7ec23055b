"""Replies in the shape that SGLang's Engine and native routes give them."""

from dataclasses import dataclass, field
from typing import Any

from plait.engine.reply import Reply, Update
from plait.protocol.request import Logprob

Result = dict[str, Any]


@dataclass(frozen=True)
class FlushResult:
    success: bool

    def __bool__(self) -> bool:
        return self.success


@dataclass(frozen=True)
class Call:
    """Of `generate` or `chat`."""

    replies: list[Reply]
    single: bool  # it is answered by one result and not by a list
    _so_far: dict[tuple[int, str], list[Any]] = field(default_factory=dict)  # by a reply's number and a field's name

    def results(self) -> Result | list[Result]:
        results = [_result(reply, reply.text, 0) for reply in self.replies]
        return results[0] if self.single else results

    def streamed(self, update: Update, incremental: bool) -> Result:
        """It must be given every update. Earlier log-probabilities are kept, since writing them again is slow."""
        result = _result(update.reply, update.text, update.first_token)
        if not incremental:
            result |= {"text": update.reply.text, "output_ids": list(update.reply.tokens)}
            for name, value in (meta := result["meta_info"]).items():
                if name.endswith("_logprobs"):
                    (earlier := self._so_far.setdefault((update.number, name), [])).extend(value)
                    meta[name] = list(earlier)
        return result if self.single else {**result, "index": update.number}


def _result(reply: Reply, text: str, first_token: int) -> Result:
    meta: dict[str, Any] = {
        "id": reply.name,
        "finish_reason": _finish_reason(reply),
        "prompt_tokens": len(reply.request.prompt),
        "completion_tokens": len(reply.tokens),
        "cached_tokens": reply.cached_tokens,
        "reasoning_tokens": reply.reasoning_tokens,
        "num_retractions": reply.preemptions,
        "weight_version": "default",
    }
    if reply.finish:
        meta["e2e_latency"] = reply.latency
    if rounds := reply.rounds:
        meta |= {
            "spec_verify_ct": rounds.count,
            "spec_accept_length": len(reply.tokens) / rounds.count if rounds.count else 0.0,
            "spec_accept_rate": rounds.accepted / rounds.proposed if rounds.proposed else 0.0,
            "spec_num_correct_drafts": rounds.accepted,
            "spec_num_proposed_drafts": rounds.proposed,
        }
    if options := reply.request.logprobs:
        start = options.prompt_start
        if start is None or first_token:
            meta |= _logprob_fields("input", reply, [], [])
        else:
            meta |= _logprob_fields("input", reply, reply.request.prompt[start : start + 1], reply.prompt_logprobs)
        meta |= _logprob_fields("output", reply, [], reply.logprobs[first_token:])
    result = {"text": text, "output_ids": reply.tokens[first_token:], "meta_info": meta}
    return result | {"message": reply.message.as_chat()} if reply.message and reply.finish else result


def _finish_reason(reply: Reply) -> dict[str, Any] | None:
    if reply.finish == "abort":
        return {"type": "abort", "message": "Aborted on request.", "status_code": None, "err_type": None}
    if reply.finish == "length":
        return {"type": "length", "length": len(reply.tokens)}
    return {"type": "stop", "matched": reply.matched} if reply.finish else None


def _logprob_fields(side: str, reply: Reply, unscored: list[int], entries: list[Logprob]) -> dict[str, Any]:
    options, namer = reply.request.logprobs, reply.token_namer
    assert options is not None

    def triples(pairs: list[Any]) -> list[Any]:
        return [(value, token, namer.token_text(token) if namer else None) for value, token in pairs]

    own = [(None, token) for token in unscored] + [(entry.value, entry.token) for entry in entries]
    fields, blanks = {f"{side}_token_logprobs": triples(own)}, [None] * len(unscored)
    if options.top:
        fields[f"{side}_top_logprobs"] = blanks + [triples(entry.top) for entry in entries]
    if options.token_ids:
        fields[f"{side}_token_ids_logprobs"] = blanks + [triples(entry.chosen) for entry in entries]
    return fields
