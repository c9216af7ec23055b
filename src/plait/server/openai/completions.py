"""/v1/completions"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from plait.engine.calls import generate_call
from plait.engine.intake import MAX_LOGPROBS, Intake, parse_options
from plait.engine.reply import Reply, Update
from plait.protocol.errors import RequestError
from plait.protocol.request import Logprob
from plait.server.openai.common import ending
from plait.server.openai.fields import Delivery, Json, refuse_unsupported, request_keywords, sampling_params
from plait.text.detokenizer import Detokenizer


class _Fields(msgspec.Struct, frozen=True):
    prompt: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] | None = None


@dataclass(frozen=True)
class _Echo:
    text: str
    offsets: list[int]  # of the prompt's tokens


class CompletionChoices:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, intake: Intake, body: Json) -> None:
        refuse_unsupported(body, {"top_logprobs": ()})
        fields, self.delivery = parse_options(_Fields, body), parse_options(Delivery, body)
        prompt = [fields.prompt] if isinstance(fields.prompt, str) else fields.prompt
        texts, ids = (prompt, None) if isinstance(prompt[0], str) else (None, prompt)
        if texts and not fields.add_special_tokens:
            raise RequestError("add_special_tokens cannot be false; send token ids, to which nothing is added.")
        keywords = request_keywords(body) | {
            "return_logprob": fields.logprobs is not None,
            "top_logprobs_num": fields.logprobs,
            "logprob_start_len": 0 if fields.echo else -1,
        }
        params = sampling_params(body, default_limit=16)
        self._tokenizer = intake.tokenizer
        self.replies = generate_call(intake, texts, ids, params, keywords, self.delivery.stream).replies
        self.samples = self.replies[0].request.params.n
        self._echoes = [
            self._echo(reply.request.prompt, texts[index] if texts else None) if fields.echo else _Echo("", [])
            for index, reply in enumerate(self.replies[:: self.samples])
        ]

    def whole(self, index: int, reply: Reply) -> Json:
        return self._choice(Update(index, reply, reply.text, 0))

    def chunks(self, update: Update) -> list[Json]:
        choice = self._choice(update)
        return [choice] if choice["text"] or choice["logprobs"] or update.reply.finish else []

    def _choice(self, update: Update) -> Json:
        reply, first, echo = update.reply, update.first_token, self._echoes[update.index // self.samples]
        logprobs = None
        if reply.request.logprobs is not None:
            tokens, offsets = reply.tokens[first:], [len(echo.text) + offset for offset in reply.offsets[first:]]
            entries: Sequence[Logprob | None] = reply.logprobs[first:]
            if echo.offsets and first == 0:
                tokens, entries = reply.request.prompt + tokens, [None, *reply.prompt_logprobs, *entries]
                offsets = echo.offsets + offsets
            logprobs = {
                "tokens": [self._name(token) for token in tokens],
                "token_logprobs": [entry and entry.value for entry in entries],
                "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
                "text_offset": offsets,
            }
        text = update.text if first else echo.text + update.text
        return {"index": update.index, "text": text, "logprobs": logprobs, **ending(reply)}

    def _echo(self, prompt: list[int], given: str | None) -> _Echo:
        """Text comes back as it was given, which decoding may not restore. A BOS shows only if it was written."""
        detokenizer = Detokenizer(self._tokenizer, [], skip_special=False)
        bos = self._tokenizer.encode_raw("")[:1] == prompt[:1]
        unseen = int(bos and not (given or "").startswith(self._tokenizer.decode(prompt[:1])))
        pieces = [""] * unseen + [detokenizer.push([token]) for token in prompt[unseen:]]
        text = "".join(pieces) + detokenizer.flush() if given is None else given
        return _Echo(text, [min(offset, len(text)) for offset in accumulate(map(len, pieces[:-1]), initial=0)])

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        # Worst first, so that of two tokens with the same text the likelier one stays; then back to best first.
        named = {self._name(token): value for value, token in sorted({*entry.top, (entry.value, entry.token)})}
        return dict(sorted(named.items(), key=lambda item: -item[1]))

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
