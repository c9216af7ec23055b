"""/v1/models"""

import time
from collections.abc import Sequence

from fastapi import APIRouter, Response

from plait.engine.frontend import Frontend
from plait.protocol.errors import shown
from plait.server.errors import Fault
from plait.server.http import json_response


def model_routes(frontend: Frontend, names: Sequence[str]) -> APIRouter:
    router = APIRouter(prefix="/v1/models")
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "plait",
        "root": frontend.config.model_path,
        "max_model_len": frontend.ready.limits.request_tokens,
    }

    @router.get("")
    async def models() -> Response:
        return json_response({"object": "list", "data": [{"id": name, **card} for name in names]})

    @router.get("/{name:path}")
    async def model(name: str) -> Response:
        if name in names:
            return json_response({"id": name, **card})
        message = f"The model {shown(name)} is not served here; see /v1/models."
        return Fault(404, message, "model_not_found").response(router.prefix)

    return router
