"""Prometheus metrics, under SGLang's names or vLLM's, since dashboards and routers match whole names."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from starlette.responses import Response

from plait.engine.frontend import Frontend
from plait.engine.meter import BOUNDS, Histogram

_Row = tuple[str | None, str | None, str, float | Histogram | dict[str, int]]  # the two names, the help, the value


def metrics_response(frontend: Frontend, prefix: str, model_name: str) -> Response:
    return Response(generate_latest(_Collector(frontend, prefix, model_name)), media_type="text/plain; version=0.0.4")


def _rows(frontend: Frontend) -> list[_Row]:
    meter, load, usage = frontend.streams.meter, frontend.client.load, frontend.cache_usage
    capacity, prompts, endings = frontend.cache_tokens, meter.prompt_tokens, meter.endings
    finished = {reason: endings[reason] for reason in ("stop", "length")}
    return [
        ("num_running_reqs", "num_requests_running", "Requests in the batch.", load.running),
        ("num_queue_reqs", "num_requests_waiting", "Requests that wait.", load.waiting),
        ("token_usage", "kv_cache_usage_perc", "Share of the cache that running requests hold.", usage),
        ("num_used_tokens", None, "That share, in tokens.", round(usage * capacity)),
        ("max_total_num_tokens", None, "Tokens that the cache holds.", capacity),
        ("gen_throughput", None, "Output tokens a second, over the last five.", meter.throughput),
        ("cache_hit_rate", None, "Share of all prompt tokens that were cached.", meter.cached_tokens / max(prompts, 1)),
        ("spec_accept_length", None, "Tokens for each round of speculation.", meter.accept_length),
        ("spec_accept_rate", None, "Share of all drafts accepted.", meter.accepted_drafts / max(meter.drafts, 1)),
        ("prompt_tokens_total", "prompt_tokens_total", "Prompt tokens.", prompts),
        ("generation_tokens_total", "generation_tokens_total", "Output tokens.", meter.generated_tokens),
        (None, "prefix_cache_queries_total", "Prompt tokens looked for in the cache.", prompts),
        ("cached_tokens_total", "prefix_cache_hits_total", "Prompt tokens that were cached.", meter.cached_tokens),
        ("num_requests_total", None, "Requests that finished.", sum(finished.values())),
        (None, "request_success_total", "Requests that finished.", finished),
        ("num_aborted_requests_total", None, "Requests that were aborted or given up.", endings["abort"]),
        ("num_retracted_requests_total", "num_preemptions_total", "Preemptions.", meter.preemptions),
        (None, "spec_decode_num_drafts_total", "Rounds of speculation.", meter.rounds),
        (None, "spec_decode_num_draft_tokens_total", "Tokens drafted.", meter.drafts),
        (None, "spec_decode_num_accepted_tokens_total", "Drafts accepted.", meter.accepted_drafts),
        ("time_to_first_token_seconds", "time_to_first_token_seconds", "Until the first token.", meter.first_token),
        ("inter_token_latency_seconds", "inter_token_latency_seconds", "Between two tokens.", meter.inter_token),
        ("e2e_request_latency_seconds", "e2e_request_latency_seconds", "Until the last token.", meter.whole),
        ("queue_time_seconds", "request_queue_time_seconds", "Until the first step.", meter.queue),
    ]


@dataclass(frozen=True)
class _Collector:
    frontend: Frontend
    prefix: str
    model_name: str

    def collect(self) -> Iterator[Metric]:
        for sglang, vllm, meaning, value in _rows(self.frontend):
            if name := (sglang if self.prefix == "sglang" else vllm):
                yield self._family(f"{self.prefix}:{name}", meaning, value)

    def _family(self, name: str, meaning: str, value: float | Histogram | dict[str, int]) -> Metric:
        if isinstance(value, Histogram):
            histogram = HistogramMetricFamily(name, meaning, labels=["model_name"])
            buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(value.counts), strict=True))
            histogram.add_metric([self.model_name], buckets, value.sum)
            return histogram
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, meaning, labels=["model_name", "finished_reason"])
        for reason, number in value.items() if isinstance(value, dict) else [("", value)]:
            family.add_metric([self.model_name, reason] if reason else [self.model_name], number)
        return family
