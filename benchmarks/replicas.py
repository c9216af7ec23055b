"""What `--dp-size 2` adds to a stream's latency, and what its routing reuses: python benchmarks/replicas.py MODEL

Every engine runs on one CPU thread. Two plain servers stand for one replica and, chosen by lot, for random routing.
"""

import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import httpx

CHAT = "/v1/chat/completions"
TOKENS, STREAMS = 32, 60
CONVERSATIONS, TURNS = 16, 5


@contextmanager
def server(model: str, *flags: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "plait", "serve", model, "--port=0", "--device=cpu", "--log-level=warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}) as own:
        try:
            url = next(found[0] for line in own.stdout or () if (found := re.search(r"http://\S+", line)))
            yield httpx.Client(base_url=url, timeout=600, trust_env=False)
        finally:
            own.terminate()


def stream(client: httpx.Client, number: int) -> tuple[float, float]:
    """Milliseconds to the first token, and for each later one."""
    messages = [{"role": "user", "content": f"{number}: tell me a long story."}]
    body = {"messages": messages, "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0, "stream": True}
    start = time.perf_counter()
    with client.stream("POST", CHAT, json=body) as response:
        times = [time.perf_counter() for line in response.iter_lines() if re.search(r'"content":"[^"]', line)]
    return 1000 * (times[0] - start), 1000 * (times[-1] - times[0]) / (TOKENS - 1)


def converse(clients: list[httpx.Client]) -> str:
    lots, cached, prompts = random.Random(0), 0, 0
    chats = [[{"role": "system", "content": "Answer briefly and with care. " * 45}] for _ in range(CONVERSATIONS)]
    for client in clients:
        client.post("/flush_cache?timeout=60").raise_for_status()
    for _ in range(TURNS):
        for chat in lots.sample(chats, len(chats)):
            chat.append({"role": "user", "content": f"What is {lots.randrange(10**6)} plus one? " * 10})
            client = clients[int(lots.random() * len(clients))]  # one draw, so that every run has the same prompts
            reply = client.post(CHAT, json={"messages": chat, "max_tokens": 8, "temperature": 0})
            chat.append({"role": "assistant", "content": reply.json()["choices"][0]["message"]["content"]})
            cached += reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            prompts += reply.json()["usage"]["prompt_tokens"]
    return f"{cached:,} of {prompts:,} prompt tokens cached, {prompts - cached:,} computed"


def main(model: str) -> None:
    with server(model) as plain, server(model) as other, server(model, "--dp-size=2") as replicas:
        pairs = [(stream(plain, number), stream(replicas, number)) for number in range(STREAMS + 4)][4:]
        for name, runs in zip(("plain", "replicas"), zip(*pairs, strict=True), strict=True):
            first, later = map(median, zip(*runs, strict=True))
            print(f"{name}: {first:.1f} ms to the first token, {later:.2f} ms for each later one", flush=True)
        for name, clients in (("one replica", [plain]), ("random", [plain, other]), ("by prefix", [replicas])):
            print(f"{name}: {converse(clients)}", flush=True)
        print(*re.findall(r"^sglang:num_requests_total.*", replicas.get("/metrics").text, re.MULTILINE), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
