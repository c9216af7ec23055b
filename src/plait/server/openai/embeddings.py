"""/v1/embeddings"""

from base64 import b64encode
from typing import Annotated, Any, Literal

import msgspec

from plait.engine.encoding import encode_call, unit
from plait.engine.intake import COMMON_KEYWORDS, Intake, parse_options
from plait.protocol.errors import RequestError
from plait.server.exchange import Exchange, Plain
from plait.server.http import Json, picked
from plait.server.native import prompt_usage
from plait.server.openai.fields import texts_or_ids


class EmbeddingFields(msgspec.Struct, frozen=True):
    input: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool | None = None


def embeddings(intake: Intake, body: Json, model: str) -> Exchange:
    if intake.spec.task == "classify":
        raise RequestError("This model is a classifier, which gives no embeddings; use /v1/score or /v1/rerank.")
    if body.get("truncate_prompt_tokens") is not None:
        raise RequestError("truncate_prompt_tokens is not supported; set truncate to true to cut at the context.")
    fields = parse_options(EmbeddingFields, body)
    texts, ids = texts_or_ids(fields.input)
    keywords = picked(body, "rid", *COMMON_KEYWORDS, "truncate")
    call = encode_call(intake, texts, ids, fields.dimensions, keywords)

    def result() -> Json:
        rows, packed = unit(call.vectors()).astype("<f4"), fields.encoding_format == "base64"
        vectors = [b64encode(row.tobytes()).decode() for row in rows] if packed else rows.tolist()
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"object": "list", "model": model, "data": data, "usage": prompt_usage(call.replies)}

    return Plain(call.queue, result)
