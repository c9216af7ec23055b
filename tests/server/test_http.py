import asyncio

from plait.server.http import EventStream


def test_a_stream_with_a_backlog_lets_others_run_and_notices_a_hang_up():
    sent, closed = [], []

    async def backlog():
        try:
            for number in range(1000):
                yield {"number": number}
        finally:
            closed.append(True)

    async def send(message):
        sent.append(message)

    async def receive():
        return {"type": "http.disconnect"}

    asyncio.run(EventStream(backlog())({}, receive, send))
    assert closed and 0 < len(sent) < 10
