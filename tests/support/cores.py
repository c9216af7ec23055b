"""The engine without its thread, for tests that look inside between steps."""

import weakref
from itertools import count

import torch

from plait.bench.run import preset_folder
from plait.config.blueprint import draw_up
from plait.config.describe import describe
from plait.config.engine import EngineConfig
from plait.config.support import choose_implementation
from plait.engine.calls import generate_call
from plait.engine.encoding import encode_call
from plait.engine.intake import Intake
from plait.engine.loop import core_for
from plait.protocol.messages import Vocabulary
from plait.runner.load import load_runner
from plait.state.ranks import ALONE
from plait.text.chat import Chat
from tests.support.tokenizers import tokenizer_from


def spec_of(folder, **options):
    """Of a model that plait's own layers serve."""
    config = EngineConfig.parse({"model_path": folder, "model_impl": "native", **options})
    return choose_implementation(describe(folder, config), config).spec


def preset_of(name, **options):
    with preset_folder(name) as folder:
        return draw_up(EngineConfig.parse({"model_path": folder, **options}))


def opened(runner, ahead=True):
    runner.arena.bytes.fill_(0xFF)
    runner.runs_ahead |= ahead
    return runner


class OpenEngine:
    """Its arena starts as NaN, and on a CPU too it runs a step `ahead`. By its clock all steps take as long."""

    def __init__(self, folder, ops=None, text=False, team=None, ahead=True, **options):
        """`team` makes one from the blueprint."""
        config = EngineConfig.parse({"model_path": folder, "dtype": "float32", "max_total_tokens": 2048, **options})
        blueprint = draw_up(config)
        team = team and team(blueprint)
        ranks = team.gather(lambda: None, rehearsed=False) if team else ALONE
        self.runner = opened(load_runner(blueprint, ops, ranks=ranks), ahead)
        self.core = core_for(self.runner, not config.disable_radix_cache, count().__next__, team)
        self.cache = self.core.scheduler.cache
        spec = blueprint.target.spec
        tokenizer = tokenizer_from(blueprint.target.source, spec.context_length) if text else None
        self.intake = Intake(
            config, spec, self.runner.limits, (text and (tokenizer, Chat(tokenizer, config))) or None, count()
        )
        if text:
            self.core.guides.vocabulary = Vocabulary(
                tokenizer.backend.to_str(), spec.vocab_size, sorted(self.intake.ends)
            )
            weakref.finalize(self, self.core.guides.close)

    def squeeze(self, pages):
        """From now on, running requests find only so many pages in any group, however many a slab holds."""
        pool, can_allocate = self.cache.pool, self.cache.pool.can_allocate
        pool.can_allocate = lambda counts: (
            can_allocate(counts)
            and all(len(group.users) + count <= pages for group, count in zip(pool._groups, counts, strict=True))
        )

    def submit(self, prompts, params, stream=False, **keywords):
        call = generate_call(self.intake, None, prompts, params, keywords, stream)
        for reply in call.replies:
            self.core.add(reply.request)
        compiled = []
        while self.core.guides.compiling:  # so that they all start together, whichever worker is up first
            compiled += self.core.guides.compiled()
        for request in sorted(compiled, key=lambda request: request.key):
            self.core.scheduler.add(request)
        return call

    def generate(self, prompts, params, **keywords):
        call = self.submit(prompts, params, **keywords)
        return self._finish(call)

    def encode(self, prompts, **keywords):
        call = encode_call(self.intake, None, prompts, None, keywords)
        for reply in call.queue:
            self.core.scheduler.add(reply.request)
        return self._finish(call)

    @torch.inference_mode()  # as in the engine's own loop
    def _finish(self, call):
        replies = {reply.request.key: reply for reply in call.replies}
        while self.core.scheduler.busy:
            for output in self.core.step():
                if output.key in replies:
                    replies[output.key].update(output)
        assert self.cache.pool.held_bytes == 0 and not self.core.guides._owners
        return call.results()


def meta(results, key):
    return [result["meta_info"][key] for result in results]


def assert_replayed(engine, steps, tails=True):
    """By the device's tuned ops. Only a GPU replays the tails of steps with prompts."""
    runner = engine.runner
    assert runner.ops.name == runner.device.type
    assert runner.passes.replays[0] >= steps and bool(runner.passes.replays[1]) == (tails and runner.ops.name == "cuda")
