"""/v1/chat/completions"""

from typing import Annotated

import msgspec

from plait.engine.calls import chat_call
from plait.engine.intake import MAX_LOGPROBS, Intake, parse_options
from plait.engine.message import Piece
from plait.engine.reply import Reply, Update
from plait.protocol.errors import RequestError
from plait.server.http import Json, picked
from plait.server.openai.choices import Choices, ending
from plait.server.openai.fields import refuse_unsupported, sampling_params
from plait.text.chat import ChatOptions


class ChatFields(msgspec.Struct, frozen=True):
    messages: list[Json]
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0


class ChatCompletion(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, intake: Intake, body: Json, model: str) -> None:
        refuse_unsupported(body, {"echo": (), "add_special_tokens": ()})
        super().__init__(intake, body, model)
        fields = parse_options(ChatFields, body)
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs needs logprobs; set logprobs to true, or leave top_logprobs out.")
        self._top = fields.top_logprobs if fields.logprobs else None
        keywords = self.keywords(body, self._top, scores_prompt=False)
        keywords |= picked(body, *ChatOptions.__struct_fields__)
        params = sampling_params(intake, body, default_limit=None)
        self.replies = chat_call(intake, fields.messages, params, keywords, self.stream).replies
        self.samples = len(self.replies)

    def whole(self) -> Json:
        body = super().whole()
        first = body["choices"][0]  # vLLM has these beside the choices, and SGLang within them
        return body | {name: first[name] for name in ("prompt_token_ids", "prompt_logprobs") if name in first}

    def choice(self, number: int, reply: Reply) -> Json:
        assert reply.message
        written = {"index": number, "message": reply.message.as_chat(), "logprobs": self._logprobs(reply, 0)}
        return {**written, **ending(reply), **self.extras(reply, 0)}

    def chunks(self, update: Update) -> list[Json]:
        reply, first = update.reply, update.first_token
        blank = {"index": update.number, "logprobs": None, "finish_reason": None}
        chunks: list[Json] = [{**blank, "delta": delta} for piece in update.pieces if (delta := _delta(piece))]
        logprobs, extras = self._logprobs(reply, first), self.extras(reply, first)
        if logprobs or extras:  # also for tokens whose text is held back
            chunks = chunks or [{**blank, "delta": {}}]
            chunks[-1] |= {"logprobs": logprobs, **extras}
        if first == 0:
            chunks.insert(0, {**blank, "delta": {"role": "assistant", "content": ""}})
        if reply.finish:
            chunks.append({**blank, "delta": {}, **ending(reply)})
        return chunks

    def _logprobs(self, reply: Reply, first_token: int) -> Json | None:
        if self._top is None:
            return None
        content = [
            self._token(entry.value, entry.token) | {"top_logprobs": [self._token(*p) for p in entry.top[: self._top]]}
            for entry in reply.logprobs[first_token:]
        ]
        return {"content": content}

    def _token(self, logprob: float, token: int) -> Json:
        data = self.tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}


def _delta(piece: Piece) -> Json | None:
    block, text = piece
    if block.kind == "call":
        opening = {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": ""}}
        return {
            "tool_calls": [{"index": block.call_number, **({"function": {"arguments": text}} if text else opening)}]
        }
    if not text:
        return None
    return {"content": text} if block.kind == "text" else {"reasoning_content": text, "reasoning": text}
