"""A server that streams completions as it is told, and remembers what it was asked."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web


@contextmanager
def serving(routes):
    """Gives the address of these aiohttp routes, served from a thread on loopback."""
    loop, app = asyncio.new_event_loop(), web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
        asyncio.run_coroutine_threadsafe(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start(), loop).result()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def event(body):
    return f"data: {json.dumps(body)}\n\n".encode()


class Mock:
    """Its replies count up from the prompt's last id, and it says that half of each prompt was cached."""

    def __init__(self, per_chunk=1, delay=0.0, together=1, plain=False, key=None, faults=None):
        self.per_chunk, self.delay, self.key = per_chunk, delay, key
        self.plain = plain  # none of the extensions: no ids, cached tokens or usage in each chunk
        self.faults = faults or {}  # by the request's number: a status, bytes to end the stream with, "hang" or "drop"
        self.bodies, self.running, self.peak = [], 0, 0
        self._together = asyncio.Barrier(together)  # no reply begins until this many requests wait

    def __enter__(self):
        self._serving = serving([web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)])
        self.url = self._serving.__enter__()
        return self

    def __exit__(self, *exception):
        self._serving.__exit__(*exception)

    async def _models(self, request):
        if request.headers.get("Authorization") != (self.key and f"Bearer {self.key}"):
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})

    async def _complete(self, request):
        assert request.headers.get("Authorization") == (self.key and f"Bearer {self.key}")
        body = await request.json()
        fault = self.faults.get(len(self.bodies))
        self.bodies.append(body)
        if isinstance(fault, int):
            return web.json_response({"error": {"message": "The queue is full."}}, status=fault)
        self.running += 1
        self.peak = max(self.peak, self.running)
        await self._together.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b": keep-alive\n\n")
        if fault == "hang":
            await asyncio.Future()
        if fault == "drop":
            request.transport.close()
            return response
        for data in [fault] if fault else self._events(body):
            await asyncio.sleep(self.delay)
            await response.write(data[:20])  # a read may end anywhere
            await asyncio.sleep(0)
            await response.write(data[20:])
        self.running -= 1
        return response

    def _events(self, body):
        prompt, limit = body["prompt"], body["max_tokens"]
        usage = {"prompt_tokens": len(prompt)}
        for start in range(0, limit, self.per_chunk):
            usage["completion_tokens"] = end = min(start + self.per_chunk, limit)
            choice = {"text": "word", "finish_reason": "length" if end == limit else None}
            if body.get("return_token_ids") and not self.plain:
                choice["token_ids"] = [prompt[-1] + 1 + place for place in range(start, end)]
            yield event({"choices": [choice], "usage": None if self.plain else usage})
        details = None if self.plain else {"cached_tokens": len(prompt) // 2}
        yield event({"choices": [], "usage": usage | {"prompt_tokens_details": details}}) + b"data: [DONE]\n\n"
