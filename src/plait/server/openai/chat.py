"""/v1/chat/completions"""

from typing import Annotated

import msgspec

from plait.engine.calls import chat_call
from plait.engine.intake import MAX_LOGPROBS, Intake, parse_options
from plait.engine.reply import Reply, Update
from plait.protocol.errors import RequestError
from plait.server.openai.common import ending
from plait.server.openai.fields import Delivery, Json, refuse_unsupported, request_keywords, sampling_params

_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "chat_template_kwargs")


class _Fields(msgspec.Struct, frozen=True):
    messages: list[Json]
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0


class ChatChoices:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, intake: Intake, body: Json) -> None:
        refuse_unsupported(body, {"echo": (), "add_special_tokens": ()})
        fields, self.delivery = parse_options(_Fields, body), parse_options(Delivery, body)
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("top_logprobs needs logprobs; set logprobs to true, or leave top_logprobs out.")
        params = sampling_params(body, default_limit=None)
        keywords = request_keywords(body) | {name: body.get(name) for name in _TEMPLATE_FIELDS}
        keywords |= {"return_logprob": fields.logprobs, "top_logprobs_num": fields.top_logprobs}
        self.replies = chat_call(intake, fields.messages, params, keywords, self.delivery.stream).replies
        self.samples = len(self.replies)
        self._tokenizer = intake.tokenizer

    def whole(self, index: int, reply: Reply) -> Json:
        message = {"role": "assistant", "content": reply.text}
        return {"index": index, "message": message, "logprobs": self._logprobs(reply, 0), **ending(reply)}

    def chunks(self, update: Update) -> list[Json]:
        reply, blank = update.reply, {"index": update.index, "logprobs": None, "finish_reason": None}
        chunks: list[Json] = []
        if update.first_token == 0:
            chunks.append({**blank, "delta": {"role": "assistant", "content": ""}})
        logprobs = self._logprobs(reply, update.first_token)
        if update.text or logprobs:
            chunks.append({**blank, "delta": {"content": update.text}, "logprobs": logprobs})
        if reply.finish:
            chunks.append({**blank, "delta": {}, **ending(reply)})
        return chunks

    def _logprobs(self, reply: Reply, first_token: int) -> Json | None:
        if reply.request.logprobs is None:
            return None
        content = [
            {**self._token(entry.value, entry.token), "top_logprobs": [self._token(*pair) for pair in entry.top]}
            for entry in reply.logprobs[first_token:]
        ]
        return {"content": content}

    def _token(self, logprob: float, token: int) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}
