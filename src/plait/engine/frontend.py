"""A running engine as its callers see it, whether its step loop is in a thread or a process."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import msgspec

from plait import __version__
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.source import ModelSource, find_tokenizer
from plait.engine.client import Client
from plait.engine.intake import Intake, preferred_params
from plait.engine.link import Link, signals_deferred
from plait.engine.quota import SERVER_QUEUE, Quota
from plait.engine.streams import Streams
from plait.runner.early import collector_paused
from plait.text.chat import Chat
from plait.text.published import has_tokenizer, loading
from plait.text.tokenizer import Tokenizer


class Frontend:
    def __init__(self, config: EngineConfig, link: Link, quota: Quota | None = None) -> None:
        """A server has a `quota`."""
        self.config = config
        self.client = Client(link)
        try:
            preferred_params(config)  # so that it is refused before a long load
            self._blueprint = draw_up(config)
            self.spec, text = self._blueprint.target.spec, self._start(link)
            link.proceed()
            self.ready = self.client.ready.result()
            self.intake = Intake(config, self.spec, self.ready.limits, text, self.client.keys, quota)
            queue = config.max_queued_requests or (SERVER_QUEUE if quota else None)
            self.streams = Streams(self.client, self.intake, queue)
            if quota and text and self.spec.task == "generate":
                self.streams.prepare_for_grammars()
        except BaseException:
            self.client.close()
            raise

    def _start(self, link: Link) -> tuple[Tokenizer, Chat] | None:
        """The tokenizer loads beside torch's import and the engine's first steps."""
        config, spec, source = self.config, self._blueprint.target.spec, self._tokenizer_source()
        with collector_paused(), loading(source) if source else nullcontext() as published:
            with signals_deferred():
                link.start(self._blueprint, self.client.deliver)
            if published is None:
                return None
            tokenizer = Tokenizer(published(), spec.context_length, spec.kin.needs_bos, config.allow_auto_truncate)
            return tokenizer, Chat(tokenizer, config)

    def _tokenizer_source(self) -> ModelSource | None:
        if (config := self.config).skip_tokenizer_init:
            return None
        source = find_tokenizer(config, self._blueprint.target.source)
        if config.load_format == "dummy" and not (config.tokenizer_path or has_tokenizer(source)):
            return None  # random weights need only config.json
        return source

    def info(self) -> dict[str, Any]:
        spec, limits, client = self.spec, self.ready.limits, self.client
        state = msgspec.structs.asdict(client.load) | {"unfinished": client.unfinished, "used_slabs": client.used_slabs}
        info = msgspec.structs.asdict(self.config) | {
            "model_impl": "transformers" if self._blueprint.target.fallback else "native",
            "is_embedding": spec.task != "generate",
            "dtype": spec.dtype,
            "device": self.ready.device,
            "context_length": spec.context_length,
            "max_running_requests": limits.rows,
            "chunked_prefill_size": limits.step_tokens,
            "max_total_num_tokens": self.cache_tokens,
            "max_queued_requests": self.streams.queue_limit,
            "version": __version__,
            "internal_states": [state | {"avg_spec_accept_length": self.streams.meter.accept_length}],
        }
        if self.intake.optional_tokenizer:
            info["tool_call_parser"] = self.intake.chat.tool_parser
            info["reasoning_parser"] = self.intake.chat.reasoning_parser
        if speculation := self._blueprint.speculation:
            drafts, drafter = speculation.drafts, self._blueprint.drafter
            info["speculative_algorithm"] = speculation.algorithm
            info["speculative_draft_model_path"] = drafter.source.name if drafter else None
            info["speculative_num_steps"] = None if drafts.adaptive else drafts.depth
            info["speculative_num_draft_tokens"] = 1 + drafts.most
            info["speculative_eagle_topk"] = drafts.branches
        return info

    def model_info(self) -> dict[str, Any]:
        config = self.config
        return {
            "model_path": config.model_path,
            "served_model_name": config.model_path,
            "tokenizer_path": config.tokenizer_path or config.model_path,
            "is_generation": self.spec.task == "generate",
            "weight_version": "default",
            "model_type": self.spec.fields.read(str, "model_type", default=None),
            "architectures": [self.spec.architecture],
            "has_image_understanding": False,
        }

    @cached_property
    def cache_tokens(self) -> int:
        limits, memory, asked = self.ready.limits, self._blueprint.memory, self.config.max_total_tokens
        slabs = memory.slabs_to_hold(asked, limits.step_tokens) if asked else limits.slabs
        return memory.tokens_held(slabs, limits.step_tokens) if memory.groups else 0

    @property
    def cache_usage(self) -> float:
        """The share of the cache that running requests hold."""
        return self.client.load.held_bytes / max(self.ready.limits.memory.cache, 1)

    def close(self) -> None:
        self.client.close()
        self.streams.close()
