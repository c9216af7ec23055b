"""Keeps `plait serve` busy with too little memory and clients that misbehave, and fails unless all stays right.

    python benchmarks/soak.py small-hybrid --seconds 1800 --tolerance 2e-5 --speculative-algorithm NGRAM

MODEL is a folder, a hub id, a preset of `plait bench`, or `small-hybrid`; the last two get random weights. Flags that
this script does not know go to the server; give none for keys, replicas, truncation or incremental streams. It runs in
float32, so that only a near tie may change an answer.

Every request is first answered alone, on an empty cache. Traffic then comes in rounds. After each the server must hold
no row and no page, and whatever answer differed must be a near tie. Memory must be flat after the first third.
"""

import argparse
import asyncio
import json
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, count, islice, product
from pathlib import Path
from statistics import median
from string import ascii_lowercase
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import aiohttp
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from plait.config.families import all_presets

Json = dict[str, Any]

NATIVE, COMPLETIONS, CHAT, MESSAGES = "/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages"
PATIENCE = 300  # seconds of silence that count as a hang
LEAST_REQUESTS = 2  # of a client in a round, so that a short soak on a busy machine still tries everything
NUDGES = 12
MIB = 1 << 20
SMALL_HYBRID = {  # every kind of state, in a model that a CPU runs quickly
    "num_hidden_layers": 5,
    "layer_types": ["jet", "attn", "swa", "jet", "attn"],
    "efficient_attention_config": {
        "jet": {"conv_size": 4, "dconv_generator_reduction": 8, "num_heads": 2, "head_dim": 32, "expand_v": 2},
        "swa": {"window_size": 48},
    },
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "vocab_size": 1024,
    "tie_word_embeddings": False,
}
TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}assistant: "
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "presence_penalty": 0.5},
    {"temperature": 0.9, "top_p": 0.8, "min_p": 0.02},
]
BAD_FIELDS = [
    {"temperature": -1},
    {"max_tokens": 10**9},
    {"n": 0},
    {"top_p": "most"},
    {"stop": ["x"] * 65},
    {"logit_bias": {"99999999": 1}},
    {"regex": "(unclosed"},
    {"json_schema": {"type": "nothing"}},
    {"stop_regex": "a*"},
]
COUNTERS = {
    "tokens": "generation_tokens_total",
    "preemptions": "num_retracted_requests_total",
    "cached tokens": "cached_tokens_total",
    "aborted samples": "num_aborted_requests_total",
}
BAD_BODIES = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 5000, b'{"input_ids": [-1], "prompt": [-1]}']


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finish: str | None = None
    accepted_drafts: int = 0


Answer = dict[int, Sample]


@dataclass(eq=False)
class Case:
    """A request, in a form that fits any route."""

    route: str
    prompt: list[Any]  # ids, or messages
    params: Json
    logprobs: bool
    expected: Answer = field(default_factory=dict)

    def body(self, **more: Any) -> Json:
        if self.route == NATIVE:
            asked = {"return_logprob": True, "top_logprobs_num": 2} if self.logprobs else {}
            return {"input_ids": self.prompt, "sampling_params": self.params, **asked, **more}
        if self.route == MESSAGES:
            return {"model": "any", "messages": self.prompt, **self.params, **more}
        given, asked = ("prompt", 2) if self.route == COMPLETIONS else ("messages", True)
        logprobs = asked if self.logprobs else None
        return {given: self.prompt, **self.params, "logprobs": logprobs, "return_token_ids": True, **more}


def draw_cases(draw: random.Random, number: int, longest: int) -> list[Case]:
    """Prompts are cut from a few long texts, so that they share beginnings of every length."""
    words = ["".join(draw.choices(ascii_lowercase, k=draw.randint(1, 7))) for _ in range(60)]
    texts = [" ".join(draw.choices(words, k=longest)) for _ in range(3)]
    cases = []
    for route in islice(chain.from_iterable([NATIVE, COMPLETIONS, CHAT, NATIVE, MESSAGES] for _ in count()), number):
        text = draw.choice(texts)[: int(longest * draw.random() ** 1.5)] + draw.choice(words)
        prompt = [{"role": "user", "content": text}] if route in (CHAT, MESSAGES) else list(text.encode())
        params = {"max_tokens": 1 + int(longest / 3 * draw.random() ** 2), "seed": draw.getrandbits(32)}
        params |= {"temperature": draw.choice([0, 1])} if route == MESSAGES else draw_options(draw)
        cases.append(Case(route, prompt, params, logprobs=route != MESSAGES and draw.random() < 0.5))
    return cases


def draw_options(draw: random.Random) -> Json:
    tags = {"type": "array", "items": {"type": "string", "maxLength": draw.randint(1, 30)}, "minItems": 3}
    fields = {"age": {"type": "integer", "minimum": 0, "maximum": draw.randint(1, 999)}, "tags": tags}
    few_tokens = {"logit_bias": dict.fromkeys(map(str, draw.sample(range(65, 91), 3)), 30)}  # so that drafts are right
    extras = [
        {"ignore_eos": True},
        {"ignore_eos": True, **few_tokens},
        few_tokens,
        {"stop": ["".join(draw.choices(ascii_lowercase, k=2)) for _ in range(4)]},
        {"regex": f"([a-f]{{2,{draw.randint(2, 9)}}}[0-9], )+end"},
        {"json_schema": {"type": "object", "properties": fields, "required": list(fields)}},
    ]
    return {**draw.choice(SAMPLING), **draw.choice(extras), "n": draw.choice([1, 1, 1, 2, 4])}


def read_event(route: str, event: Any, answer: Answer) -> None:
    """Adds a whole body, or one event of a stream, to the answer."""
    if route == NATIVE:  # which repeats all that it has said
        for index, result in enumerate(event if isinstance(event, list) else [event]):
            meta = result["meta_info"]
            logprobs, finish = [entry[0] for entry in meta.get("output_token_logprobs", [])], meta["finish_reason"]
            drafts = meta.get("spec_num_correct_drafts", 0)
            sample = Sample(result["output_ids"], logprobs, result["text"], finish and finish["type"], drafts)
            answer[result.get("index", index)] = sample
    elif route == MESSAGES:
        sample, delta = answer.setdefault(0, Sample()), event.get("delta", event)
        sample.text += "".join(block.get("text", "") for block in event.get("content", [delta]))
        sample.finish = delta.get("stop_reason") or sample.finish
    else:
        for choice in event["choices"]:
            sample, scores = answer.setdefault(choice["index"], Sample()), choice["logprobs"] or {}
            sample.ids += choice.get("token_ids", [])
            sample.logprobs += scores.get("token_logprobs") or [token["logprob"] for token in scores.get("content", [])]
            sample.text += choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""
            sample.finish = choice["finish_reason"]


def departure(one: list[Any], other: list[Any]) -> int | None:
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)


class SoakError(Exception):
    pass


class Soak:
    def __init__(self, http: aiohttp.ClientSession, url: str, tolerance: float) -> None:
        self.counts, self.faults = Counter[str](), list[str]()
        self.largest_error = 0.0  # in a log-probability
        self._http, self._url, self._tolerance = http, url, tolerance
        self._changed: dict[tuple[Case, int, str], Sample] = {}
        self._usual_seconds = 0.1  # that a request takes

    async def get(self, route: str) -> str:
        async with self._http.get(route, raise_for_status=True) as response:
            return await response.text()

    async def ask(self, route: str, body: Json, answer: Answer, pause: float = 0) -> Answer:
        async with self._http.post(route, json=body) as response:
            if response.status != 200:
                raise SoakError(f"{route} gave {response.status}: {await response.text()}")
            if not body.get("stream"):
                read_event(route, await response.json(), answer)
                return answer
            async for event in events(response, pause):
                if "error" in event:
                    raise SoakError(f"a stream of {route} ended in {event}")
                read_event(route, event, answer)
        return answer

    async def ask_alone(self, case: Case) -> Answer:
        await self.get(f"/flush_cache?timeout={PATIENCE}")
        return await self.ask(case.route, case.body(), {})

    async def client(self, draw: random.Random, cases: list[Case], until: float) -> None:
        for sent in count():
            if self.faults or (sent >= LEAST_REQUESTS and time.monotonic() > until):
                return
            try:
                await (self._send_bad if draw.random() < 0.1 else self._send_good)(draw, draw.choice(cases))
            except (SoakError, aiohttp.ClientError, TimeoutError) as error:
                self.faults.append(repr(error))

    async def _send_good(self, draw: random.Random, case: Case) -> None:
        [manner] = draw.choices(["patient", "slow readers", "hang-ups", "aborts by name"], [12, 2, 5, 1])
        if manner == "aborts by name" and case.route == MESSAGES:  # which takes no name
            manner = "hang-ups"
        name, began, answer = f"soak-{draw.getrandbits(64)}", time.monotonic(), Answer()
        salt = draw.choice(["", "", "", name])
        body = case.body(stream=manner == "slow readers" or draw.random() < 0.6, cache_salt=salt, rid=name)
        body["priority"] = draw.choice([0, 0, 0, 0, 1])
        asking = asyncio.create_task(self.ask(case.route, body, answer, 0.05 * (manner == "slow readers")))
        if manner in ("hang-ups", "aborts by name"):
            await asyncio.wait([asking], timeout=2 * self._usual_seconds * draw.random() ** 2)
            if manner == "hang-ups":
                asking.cancel()
            else:
                await self._http.post("/abort_request", json={"rid": name}, raise_for_status=True)
        with suppress(asyncio.CancelledError):
            await asking
        if manner == "patient":
            self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 20
        self.counts.update(["requests", manner])
        if not asking.cancelled() and sorted(answer) != sorted(case.expected):
            raise SoakError(f"{case.route} gave {len(answer)} samples for {case.params}")
        for index, sample in answer.items():
            cut = asking.cancelled() or (manner == "aborts by name" and sample.finish == "abort")
            self._compare(case, index, sample, cut)

    def _compare(self, case: Case, index: int, sample: Sample, cut: bool) -> None:
        """One that was `cut` need only begin as expected."""
        expected = case.expected[index]
        parted = departure(sample.ids, expected.ids)
        errors = [abs(a - b) for a, b in zip(sample.logprobs[:parted], expected.logprobs, strict=False)]
        self.largest_error = max([self.largest_error, *errors])
        self.counts.update({"tokens compared": len(sample.ids), "accepted drafts": sample.accepted_drafts})
        if self.largest_error > self._tolerance or len(sample.logprobs) != len(sample.ids) * case.logprobs:
            raise SoakError(f"log-probabilities changed by {self.largest_error:.2g}, or are missing, for {case.params}")
        if cut:  # an abort flushes an unfinished character
            same = parted is None and expected.text.startswith(sample.text.rstrip("\ufffd"))
            same |= parted is None and sample.finish == "abort" and "stop" in case.params
        else:
            same = (sample.ids, sample.text, sample.finish) == (expected.ids, expected.text, expected.finish)
        if not same:
            self._changed[case, index, str(sample.ids[: (parted or 0) + 1] or sample.text)] = sample

    async def _send_bad(self, draw: random.Random, case: Case) -> None:
        self.counts["bad requests"] += 1
        if draw.random() < 0.2:  # it leaves in the middle of its body
            _, writer = await asyncio.open_connection(*self._url.removeprefix("http://").split(":"))
            writer.write(f"POST {case.route} HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{{".encode())
            writer.close()
            return
        if case.route == MESSAGES or draw.random() < 0.3:
            data = draw.choice(BAD_BODIES)
        else:
            spoilt = Case(case.route, case.prompt, case.params | draw.choice(BAD_FIELDS), case.logprobs)
            data = json.dumps(spoilt.body(stream=draw.random() < 0.5)).encode()
        async with self._http.post(case.route, data=data) as response:
            if response.status != 400 or not (await response.json())["error"]["message"]:
                raise SoakError(f"{case.route} gave {response.status} for {data[-300:]!r}")

    async def judge_changes(self) -> None:
        while self._changed:
            (case, index, _), sample = self._changed.popitem()
            if await self._is_near_tie(case, index, sample):
                self.counts["near ties"] += 1
            else:
                self.faults.append(f"{case.route} with {case.params} gave {sample}, and alone {case.expected[index]}")

    async def _is_near_tie(self, case: Case, index: int, sample: Sample) -> bool:
        """Whether the request, alone, takes the same turn once log-probabilities are moved within the tolerance.

        That also holds where noise, penalties, filters or a grammar have a say.
        """
        if case.route == MESSAGES:  # which has no ids and no bias, so the same is asked of chat
            return await self._is_near_tie_in_text(Case(CHAT, case.prompt, case.params, False), sample.text)
        expected = case.expected[index].ids
        if (parted := departure(sample.ids, expected)) is not None:
            async for answer in self._nudged(case, {sample.ids[parted]: 1, expected[parted]: -1}, parted + 1):
                if answer[index].ids == sample.ids[: parted + 1]:
                    return True
        return False

    async def _is_near_tie_in_text(self, case: Case, text: str) -> bool:
        """Each token that may lie where the texts part is nudged down in turn."""
        case.expected = await self.ask_alone(case)
        usual = case.expected[0]
        parted = departure([*text, None], [*usual.text, ""])
        for token in dict.fromkeys(reversed(usual.ids[: len(text[:parted].encode()) + 4])):
            async for answer in self._nudged(case, {token: -1}, case.params["max_tokens"]):
                if answer[0].text[: parted + 1] == text[: parted + 1] != usual.text[: parted + 1]:
                    return True
        return False

    async def _nudged(self, case: Case, signs: dict[int, int], tokens: int) -> AsyncIterator[Answer]:
        """By less and less, since a bias holds at every position, and may also turn a wider tie before this one."""
        bias = case.params.get("logit_bias", {})
        for nudge in (self._tolerance / 2**halvings for halvings in range(NUDGES)):
            moved = {str(token): bias.get(str(token), 0) + nudge * sign for token, sign in signs.items()}
            params = case.params | {"logit_bias": bias | moved, "max_tokens": tokens}
            answer = await self.ask_alone(Case(case.route, case.prompt, params, False))
            yield answer
            if all(sample.ids == case.expected[index].ids[:tokens] for index, sample in answer.items()):
                return  # a smaller one would change nothing either

    async def check_stopping(self, tokens: int) -> None:
        """A long reply that is aborted, or hung up on, must be gone before short ones have taken half of its steps."""
        params = {"temperature": 1, "ignore_eos": True}
        long, short = (Case(NATIVE, [65], params | {"max_tokens": most}, False) for most in (tokens, tokens // 20))
        for manner in ("an abort", "a hang-up"):
            async with self._http.post(NATIVE, json=long.body(stream=True, rid=manner)) as response:
                await response.content.readany()
                if manner == "an abort":
                    await self._http.post("/abort_request", json={"rid": manner}, raise_for_status=True)
                else:
                    response.close()
                for _ in range(10):
                    await self.ask(NATIVE, short.body(), {})
                    if not (await self._held()).get("running"):
                        break
                else:
                    self.faults.append(f"a request ran on after {manner}")

    async def _held(self) -> Json:
        [state] = json.loads(await self.get("/server_info"))["internal_states"]
        return {name: value for name, value in state.items() if value and not name.startswith("avg")}

    async def check_idle(self) -> None:
        """With the prefix cache flushed too, every count of what is held must come down to 0."""
        await self.get(f"/flush_cache?timeout={PATIENCE}")
        for _ in range(100):
            if not (held := await self._held()):
                return
            await asyncio.sleep(0.1)
        self.faults.append(f"the idle server still holds {held}")

    async def features(self) -> Counter[str]:
        metrics = dict(re.findall(r"(?m)^sglang:(\w+)\{.*\} (\S+)$", await self.get("/metrics")))
        return Counter({label: int(float(metrics[name])) for label, name in COUNTERS.items()})


async def events(response: aiohttp.ClientResponse, pause: float) -> AsyncIterator[Any]:
    """A slow reader pauses after each of its first reads."""
    rest, pauses = b"", 40
    async for data in response.content.iter_chunked(2048 if pause else MIB):
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])
        if pause and (pauses := pauses - 1) > 0:
            await asyncio.sleep(pause)


def memory_of(server: psutil.Process, device: str) -> dict[str, int]:
    """By process: resident bytes, without files' pages, which come and go."""
    used, processes = {}, [server, *server.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            module = re.search(r"plait[./]\w+[./](\w+)", str(process.cmdline()))
            name = "server" if process == server else module[1] if module else process.name()
            resident = process.memory_info()
            used[f"{name} {process.pid}"] = resident.rss - resident.shared
    return used if device == "cpu" else used | {"GPU": gpu_bytes({process.pid for process in processes}, device)}


def gpu_bytes(pids: set[int], device: str) -> int:
    """Of these processes. Where a container hides their ids from the driver, of all who use the card."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with suppress(OSError):
        listed = re.findall(r"(?m)^(\d+), (\d+)$", subprocess.run(query, capture_output=True, text=True).stdout)
        if own := sum(int(size) for pid, size in listed if int(pid) in pids):
            return own * MIB
    import torch

    free, total = torch.cuda.mem_get_info(device)
    return total - free


async def run(url: str, server: psutil.Process, given: argparse.Namespace) -> list[str]:
    timeout, connector = aiohttp.ClientTimeout(sock_read=PATIENCE), aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, timeout=timeout, connector=connector, read_bufsize=4096) as http:
        soak, began = Soak(http, url, given.tolerance), time.monotonic()
        info = json.loads(await soak.get("/server_info"))
        cases = draw_cases(random.Random(given.seed), given.cases, given.longest)
        for case in cases:
            case.expected = await soak.ask_alone(case)
        print(f"{len(cases)} requests answered alone in {time.monotonic() - began:.0f} s", flush=True)
        before, history = await soak.features(), defaultdict[str, list[list[int]]](lambda: [[], [], []])
        began = time.monotonic()
        for number in range(given.rounds):
            until = began + given.seconds * (number + 1) / given.rounds
            draws = [random.Random(f"{given.seed} {number} {client}") for client in range(given.clients)]
            await asyncio.gather(*(soak.client(draw, cases, until) for draw in draws))
            if not soak.faults:
                await soak.judge_changes()
                await soak.check_idle()
                await soak.check_stopping(given.longest)
            if soak.faults:
                return soak.faults
            for name, size in (used := memory_of(server, info["device"])).items():
                history[name][3 * (number + 1) // (given.rounds + 1)].append(size)
            sizes = ", ".join(f"{name.split()[0]} {size / MIB:.1f}" for name, size in used.items())
            print(f"{time.monotonic() - began:5.0f} s, {soak.counts['requests']:,} requests; MiB: {sizes}", flush=True)
        counts = soak.counts + (await soak.features() - before)
    print(", ".join(f"{number:,} {name}" for name, number in sorted(counts.items())))
    print(f"log-probabilities differed by at most {soak.largest_error:.1e}")
    wanted = ["preemptions", "aborted samples", "bad requests", "slow readers"]
    wanted += ["cached tokens"] * (not info["disable_radix_cache"])
    wanted += ["accepted drafts"] * bool(info["speculative_algorithm"])
    grown = {name: median(last) - median(middle) for name, (_, middle, last) in history.items() if middle and last}
    return [f"there were no {name}" for name in wanted if not counts[name]] + [
        f"{name} grew by {size / MIB:.0f} MiB" for name, size in grown.items() if size > given.growth * MIB
    ]


def write_model(config: Json, folder: Path) -> None:
    """Its tokenizer reads text as bytes. The rest of its vocabulary is short words, which grammars must mask."""
    letters = chain.from_iterable(product(ascii_lowercase, repeat=length) for length in count(2))
    words = chain(["<|end|>"], sorted(pre_tokenizers.ByteLevel.alphabet()), map("".join, letters))
    tokenizer = Tokenizer(models.BPE(dict(zip(words, range(config["vocab_size"]), strict=False)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0, "transformers_version": "5.0.0"}))


def presets() -> dict[str, Json]:
    configs = all_presets()
    return configs | {"small-hybrid": configs["jet-nemotron-2b"] | SMALL_HYBRID}


@contextmanager
def serving(model: str, flags: list[str], log: IO[str]) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """The server's process, and its URL."""
    with TemporaryDirectory() as folder:
        if config := presets().get(model):
            write_model(config, Path(folder))
        named = [folder, "--load-format=dummy"] if config else [model]
        command = [sys.executable, "-m", "plait", "serve", *named, "--log-level=warning", *flags]
        command += ["--host=127.0.0.1", "--port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                if not (url := next(filter(None, (re.search(r"http://\S+", line) for line in server.stdout)), None)):
                    sys.exit("The server did not start.")
                yield server, url[0]
            finally:
                server.terminate()


def main(arguments: list[str] | None = None) -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=120, help="of traffic, in all rounds together")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--cases", type=int, default=100, help="different requests")
    parser.add_argument("--longest", type=int, default=700, help="about the tokens in the longest prompt")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="in a log-probability")
    parser.add_argument("--growth", type=float, default=32, help="MiB that memory may gain in the last third")
    given, flags = parser.parse_known_args(arguments)
    if given.rounds < 2:
        parser.error("memory is compared between rounds; give at least two")
    flags = ["--dtype=float32", f"--max-total-tokens={3 * given.longest}", *flags, "--metrics-names=sglang"]
    with TemporaryFile("w+") as log:
        try:
            with serving(given.model, flags, log) as (server, url):
                faults = asyncio.run(run(url, psutil.Process(server.pid), given))
                children = psutil.Process(server.pid).children(recursive=True)
        finally:
            log.seek(0)
            sys.stderr.write(logged := log.read())
    faults += ["the server logged a traceback"] * ("Traceback" in logged)  # such as a 500 for a client that had left
    faults += [f"the server ended with status {server.returncode}"] * bool(server.returncode)
    faults += [f"{child} outlived the server" for child in children if lingers(child)]
    print(*(f"FAULT: {fault[:3000]}" for fault in faults[:5]), "failed" if faults else "passed", sep="\n")
    return int(bool(faults))


def lingers(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        for _ in range(100):
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            time.sleep(0.1)
        return True
    return False


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its server is stopped too
    sys.exit(main())
