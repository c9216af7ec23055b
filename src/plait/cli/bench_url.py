"""plait bench --url"""

import json
import math
import re
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from plait.bench.workloads import Workload, named_workload, sized
from plait.cli.options import Flags
from plait.cli.terminal import print_text
from plait.protocol.errors import ConfigError, PlaitError, shown

if TYPE_CHECKING:
    from plait.bench.client import Target
    from plait.bench.load import Point

LOAD_FLAGS: Flags = {
    "url": (str, "Measure this OpenAI-compatible server, and load no model."),
    "concurrency": (list[str], "The most requests at a time, or a sweep such as 1,8,64. Default: no limit."),
    "request_rate": (list[str], "Poisson arrivals a second, or a sweep such as 2,4,8. Default: all at once."),
    "prompt_tokens": (str, "In place of a workload: a length, or a range such as 100-1024. Default: 128."),
    "output_tokens": (str, "Likewise, for replies. Default: 256."),
    "vocabulary": (int, "Prompts use the token ids below this. Default: 10001."),
    "served_model_name": (str, "Default: the first model that the server lists."),
    "api_key": (str, "Sent as a bearer token."),
    "extra_body": (str, "A JSON object of fields to add to each request."),
    "timeout": (float, "Seconds for one whole request. Default: 600."),
    "plot": (Path, "Draw the sweep in this file, such as sweep.png."),
}
_HEADING = (
    f"{'':<52}{'first token, ms':>21}{'between tokens, ms':>21}{'end to end, ms':>24}\n"
    f"{'workload':<8}{'at once':>8}{'rate':>6}{'done':>6}{'failed':>7}{'tokens/s':>10}{'cached':>7}"
    + "".join(f"{name:>{width}}" for width in (7, 7, 8) for name in ("p50", "p90", "p99"))
)
_Number = TypeVar("_Number", int, float)


def bench_url(load: dict[str, Any], names: list[str], requests: int | None, as_json: bool) -> None:
    from plait.bench.load import measure_load, warm_up

    target, workloads = _target(load), _workloads(load, names, requests)
    concurrencies = _sweep("--concurrency", load["concurrency"], int)
    rates = _sweep("--request-rate", load["request_rate"], float)
    for workload, concurrency in product(workloads, concurrencies):
        if concurrency and concurrency > (count := len(workload.turns[0].texts)):
            raise ConfigError(
                f"--concurrency {concurrency} cannot be reached, since the {workload.name} workload has only {count} "
                "to send at a time; lower it, or raise --requests."
            )
    if load["plot"]:
        if find_spec("matplotlib") is None:
            raise ConfigError("--plot needs matplotlib; install it, or plait's extra `plot`.")
        from plait.bench.plot import check_plot_path, draw

        check_plot_path(load["plot"])

    target, points = warm_up(target), []
    if not as_json:
        print_text(f"{target.model} at {target.url}\n{_HEADING}\n")
    for workload, concurrency, rate in product(workloads, concurrencies, rates):
        points.append(measure_load(target, workload, concurrency, rate))
        if not as_json:
            print_text("\n    ".join([_row(points[-1]), *_remarks(points[-1])]) + "\n")
    if as_json:
        print(json.dumps({"url": target.url, "points": [asdict(point) for point in points]}))
    if load["plot"]:
        draw(points).savefig(load["plot"])
    if failed := sum(sum(point.failures.values()) for point in points):
        raise PlaitError(f"{failed} of the requests failed, and the figures leave them out; the report says why.")


def _target(load: dict[str, Any]) -> "Target":
    from plait.bench.client import Target

    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", load["url"]):
        raise ConfigError("--url must be a plain address such as http://127.0.0.1:30000; a key goes in --api-key.")
    if not re.fullmatch(r"[ -~]*", load["api_key"] or ""):
        raise ConfigError("--api-key holds a character that no header can; look for a stray line break.")
    limits = {name: load[name] for name in ("timeout", "vocabulary") if load[name] is not None}
    for name, value in limits.items():
        if not 0 < value <= 1_000_000:
            raise ConfigError(f"--{name} cannot be {value}; give a number above 0, and at most a million.")
    try:
        extra_body = msgspec.json.decode(load["extra_body"] or "{}", type=dict)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"--extra-body must be a JSON object: {error}.") from None
    return Target(load["url"], load["api_key"], load["served_model_name"], extra_body, **limits)


def _workloads(load: dict[str, Any], names: list[str], requests: int | None) -> list[Workload]:
    prompt, output = load["prompt_tokens"], load["output_tokens"]
    if prompt is None and output is None:
        return [named_workload(name, requests) for name in names or ["offline"]]
    if names:
        raise ConfigError("A workload has lengths of its own; give --workload, or --prompt-tokens and --output-tokens.")
    return [sized(requests, _lengths("--prompt-tokens", prompt or "128"), _lengths("--output-tokens", output or "256"))]


def _lengths(flag: str, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", text)
    if match and 0 < (least := int(match[1])) <= (most := int(match[2] or least)):
        return least, most
    raise ConfigError(f"{flag} cannot be {shown(text)}; give a length such as 512, or a range such as 100-1024.")


def _sweep(flag: str, given: list[str] | None, kind: type[_Number]) -> list[_Number] | list[None]:
    if not given:
        return [None]
    text = ",".join(given)
    with suppress(ValueError):
        values = [kind(part) for part in text.split(",")]
        if all(0 < value < math.inf for value in values):
            return values
    raise ConfigError(f"{flag} cannot be {shown(text)}; give numbers above 0, such as 1,8,64.")


def _row(point: "Point") -> str:
    def cell(value: float | None, style: str, width: int) -> str:
        return f" {'-' if value is None else format(value, style):>{width - 1}}"

    cells = [
        f"{point.workload:<8}",
        cell(point.concurrency, "d", 8),
        cell(point.rate, "g", 6),
        cell(point.completed, "d", 6),
        cell(sum(point.failures.values()), "d", 7),
        cell(point.tokens_per_second, ",.1f", 10),
        cell(point.cached_share, ".0%", 7),
    ]
    latencies = ((point.first_token_ms, ",.0f", 7), (point.inter_token_ms, ",.1f", 7), (point.end_to_end_ms, ",.0f", 8))
    for values, style, width in latencies:
        cells += [cell(values.get(name), style, width) for name in ("p50", "p90", "p99")]
    return "".join(cells)


def _remarks(point: "Point") -> list[str]:
    causes = list(point.failures.items())
    remarks = [f"{count} failed: {cause}" for cause, count in causes[:5]]
    if causes[5:]:
        remarks.append(f"{sum(count for _, count in causes[5:])} failed for other causes, which --json lists")
    if point.short_replies:
        remarks.append(f"{point.short_replies} ended early: a grammar or a stop cut them, or ignore_eos was ignored")
    if point.stand_in_replies:
        remarks.append(f"{point.stand_in_replies} gave no token ids, so random ones stood for them in the next turn")
    if point.client_busy > 0.9:
        remarks.append(f"this client took {point.client_busy:.0%} of a core, and may have held the server back")
    return remarks
