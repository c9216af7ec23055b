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
from plait.server.http import Json
from plait.server.openai.choices import Choices, ending
from plait.server.openai.fields import refuse_unsupported, sampling_params, texts_or_ids
from plait.text.detokenizer import Detokenizer


class CompletionFields(msgspec.Struct, frozen=True):
    prompt: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] | None = None


@dataclass(frozen=True)
class _Echo:
    text: str
    offsets: list[int]  # of the prompt's tokens


class Completion(Choices):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, intake: Intake, body: Json, model: str) -> None:
        refuse_unsupported(body, {"top_logprobs": (), "tools": (), "tool_choice": ("none", "auto")})
        super().__init__(intake, body, model)
        fields = parse_options(CompletionFields, body)
        texts, ids = texts_or_ids(fields.prompt)
        if texts and not fields.add_special_tokens:
            raise RequestError("add_special_tokens cannot be false; send token ids, to which nothing is added.")
        self._top, self._truncates = fields.logprobs, intake.config.allow_auto_truncate
        keywords = self.keywords(body, fields.logprobs, scores_prompt=fields.echo and fields.logprobs is not None)
        params = sampling_params(intake, body, default_limit=16)
        self.replies = generate_call(intake, texts, ids, params, keywords, self.stream).replies
        self.samples = self.replies[0].request.params.n
        self._echoes = [
            self._echo(reply.request.prompt, texts[index] if texts else None) if fields.echo else _Echo("", [])
            for index, reply in enumerate(self.replies[:: self.samples])
        ]

    def choice(self, number: int, reply: Reply) -> Json:
        return self._choice(Update(number, reply, 0, reply.text))

    def chunks(self, update: Update) -> list[Json]:
        choice = self._choice(update)
        return [choice] if choice["text"] or choice["logprobs"] or self.gives_ids or update.reply.finish else []

    def _choice(self, update: Update) -> Json:
        reply, first, echo = update.reply, update.first_token, self._echoes[update.number // self.samples]
        logprobs = None
        if self._top is not None:
            tokens, offsets = reply.tokens[first:], [len(echo.text) + offset for offset in reply.offsets[first:]]
            entries: Sequence[Logprob | None] = reply.logprobs[first:]
            if echo.offsets and first == 0 and len(reply.prompt_logprobs) == len(echo.offsets) - 1:  # unless aborted
                tokens, entries = reply.request.prompt + tokens, [None, *reply.prompt_logprobs, *entries]
                offsets = echo.offsets + offsets
            logprobs = {
                "tokens": [self._name(token) for token in tokens],
                "token_logprobs": [entry and entry.value for entry in entries],
                "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
                "text_offset": offsets,
            }
        text = update.text if first else echo.text + update.text
        return {
            "index": update.number,
            "text": text,
            "logprobs": logprobs,
            **ending(reply),
            **self.extras(reply, first),
        }

    def _echo(self, prompt: list[int], given: str | None) -> _Echo:
        """Text comes back as it was given, which decoding may not restore. A BOS shows only if it was written."""
        if given is not None and self._truncates and self.tokenizer.encode_raw(given) != prompt:
            given = None  # it was cut short
        detokenizer = Detokenizer(self.tokenizer, [], skip_special=False)
        bos = self.tokenizer.encode_raw("")[:1] == prompt[:1]
        unseen = int(bos and not (given or "").startswith(self.tokenizer.decode(prompt[:1])))
        pieces = [""] * unseen + [detokenizer.push([token]) for token in prompt[unseen:]]
        text = "".join(pieces) + detokenizer.flush() if given is None else given
        return _Echo(text, [min(offset, len(text)) for offset in accumulate(map(len, pieces[:-1]), initial=0)])

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        pairs = {*entry.top[: self._top], (entry.value, entry.token)}
        # Worst first, so that of two tokens with the same text the likelier one stays; then back to best first.
        named = {self._name(token): value for value, token in sorted(pairs)}
        return dict(sorted(named.items(), key=lambda item: -item[1]))

    def _name(self, token: int) -> str:
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
