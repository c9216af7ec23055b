"""Runs a case's requests with its features, and again in a plain engine: one at a time, whole and uncached."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch

from plait.sampling.sampler import Sampler
from tests.support.checkpoints import greedy, random_ids
from tests.support.cores import OpenEngine
from tests.support.drafters import CHAIN, LOOKUP, NEXTN, TREE, assistant, blurred, drafted_by, narrowed
from tests.support.kernels import GPU
from tests.support.prediction import PlainPrediction
from tests.support.ranks import split_engine

PATTERN = r"[&']{8}-([a-z]|&'){3}[&']{4,6}x"  # & and ' are two of the three tokens that `narrowed` favours
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.6, "repetition_penalty": 1.2}
PLAIN = {"disable_radix_cache": True, "max_running_requests": 1, "chunked_prefill_size": -1, "disable_cuda_graph": True}
SHARED = 320  # tokens


@dataclass
class Ask:
    prompt: list
    params: dict
    keywords: dict


@dataclass
class Outcome:
    results: list = field(default_factory=list)  # for each ask
    aborted: list = field(default_factory=list)  # the index of an ask, and what its aborted twin got
    plans: list = field(default_factory=list)


def asks_of(case, draw):
    """Two waves of three. Each wave's first has the shared prefix, and its last has none of the case's features."""
    familiar = [5 + token % 3 for token in random_ids(60, draw.random())]  # so that a lookup finds matches
    shared = familiar + random_ids(SHARED - len(familiar), draw.random())

    def some(most):
        return random_ids(draw.randint(1, most), draw.random())

    def seeded(temperature, **more):
        return {"temperature": temperature, "seed": draw.randrange(1000), **more}

    featured = [
        (shared + some(15), narrowed(18, **seeded(1.5))),
        (familiar[draw.randrange(40) :], narrowed(18)),
        (shared + some(40), narrowed(16, **seeded(1, top_k=2))),
        (some(40), greedy(16, **seeded(0.8, min_p=0.05, top_p=1 if rounds(case) else 0.9))),
    ]
    asks, near_a_page = [], random_ids(draw.choice([11, 13, 29]), draw.random())
    for prompt, params in featured:
        params |= PENALTIES if case["penalties"] else {}
        params |= {"regex": PATTERN, "ignore_eos": False, "max_new_tokens": 40} if case["grammar"] else {}
        keywords = {"return_logprob": True, "top_logprobs_num": 2} if case["logprobs"] else {}
        keywords |= {"logprob_start_len": SHARED * (len(prompt) > SHARED)} if case["logprobs"] == "prompt" else {}
        asks.append(Ask(prompt, params, keywords))
    return [*asks[:2], Ask(some(3), greedy(12), {}), *asks[2:], Ask(near_a_page, greedy(20, **seeded(1)), {})]


def drafter_options(case, tiny):
    name, drafter = case["family"], case["drafter"]
    checkpoint, shape = tiny(name), {"chain": CHAIN, "tree": TREE}.get(case["drafts"], {})
    match drafter:
        case "lookup":
            return LOOKUP | shape
        case "sibling":
            return drafted_by(blurred(checkpoint), shape)
        case "stranger":  # with a recurrent state and a window, where the target is not of that family
            return drafted_by(tiny("llama-biased" if name == "jet-nemotron" else "jet-nemotron").folder, shape)
        case "assistant":
            return drafted_by(assistant(checkpoint, name)[0], shape)
        case "built-in":
            return NEXTN | shape | {"model_path": PlainPrediction(checkpoint, name).folder}
    return {}


def shared_options(case):
    """What the plain run has too, since it changes the model."""
    kv_cache_dtype = "fp8" if case["fp8_cache"] else "auto"
    return {"quantization": case["quantization"], "kv_cache_dtype": kv_cache_dtype, "text": case["grammar"]}


def rounds(case):
    """Whether activations are rounded to 8 bits, which lets a difference in a sum's last bit grow."""
    return case["fp8_cache"] or (not GPU and case["quantization"] in ("int8", "int4"))


class Plain(OpenEngine):
    def __init__(self, case, tiny):
        folder = tiny(case["family"]).folder
        super().__init__(folder, **shared_options(case), **PLAIN, max_total_tokens=512)
        self.runner.runs_ahead = False
        self.stored_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))

    def answer(self, ask, rival=(), tie=0):
        """It takes the `rival`'s token in place of its own where moving their logits by `tie` would choose that."""
        sampler, tokens = self.runner._sampler, iter(rival)

        def draw(logits, *rest):
            own = Sampler.draw(sampler, logits, *rest)
            if (theirs := next(tokens, None)) in (None, int(own)):
                return own
            nudged = logits.clone()
            nudged[0, theirs] += tie
            nudged[0, int(own)] -= tie
            return Sampler.draw(sampler, nudged, *rest)

        sampler.draw = draw
        return self.generate(ask.prompt, ask.params, **ask.keywords)


def featured_engine(case, tiny, draw, scarce):
    """Under pressure it has room for so `scarce` a number of tokens."""
    folder = tiny(case["family"]).folder
    options = shared_options(case) | drafter_options(case, tiny)
    options |= {"disable_radix_cache": not case["cache"], "max_running_requests": 5, "ahead": case["ahead"]}
    options["chunked_prefill_size"] = draw.randint(48, 150) if case["chunks"] else 1024
    options["max_total_tokens"] = scarce if case["pressure"] else 2048
    return split_engine(folder, 2, **options) if case["ranks"] else nullcontext(OpenEngine(folder, **options))


@torch.inference_mode()
def run_waves(engine, case, asks, draw):
    outcome, forward = Outcome(), engine.runner.forward
    engine.runner.forward = lambda plan: outcome.plans.append(plan) or forward(plan)
    for wave in (range(3), range(3, 6)):
        jobs = [(index, None) for index in wave]
        if case["aborts"]:  # twins: one ends before its first token or soon after, and one in mid-reply
            jobs += [(wave[0], draw.randint(0, 1)), (wave[1], draw.randint(2, 6))]
        draw.shuffle(jobs)
        calls = [engine.submit(asks[i].prompt, asks[i].params, **asks[i].keywords) for i, _ in jobs]
        replies = {call.replies[0].request.key: call.replies[0] for call in calls}
        doomed = {key: after for key, (_, after) in zip(replies, jobs, strict=True) if after is not None}
        with _shortage(engine, case["cache"]) if case["pressure"] and outcome.results else nullcontext():
            _drive(engine, replies, doomed)
        assert engine.cache.pool.held_bytes == 0
        ended = sorted(zip(jobs, calls, strict=True), key=lambda job: job[0][0])
        outcome.results += [call.results() for (_, after), call in ended if after is None]
        outcome.aborted += [(index, call.results()) for (index, after), call in ended if after is not None]
    return outcome


def _drive(engine, replies, doomed):
    """Each of the `doomed` is aborted once it runs and has so many tokens."""
    core = engine.core
    while core.scheduler.busy:
        outputs = core.step()
        for sequence in [run.sequence for run in core.scheduler.running]:
            if len(sequence.tokens) - len(sequence.request.prompt) >= doomed.get(sequence.request.key, 1 << 30):
                outputs += core.abort([sequence.request.key])
        for output in outputs:
            replies[output.key].update(output)


def _shortage(engine, cached):
    """A tiny model's slab holds hundreds of pages, so running requests also get none until one has been preempted."""
    scheduler, reserve, seen = engine.core.scheduler, engine.cache.reserve, set()

    def grudgingly(lease, *more):
        running = {id(run.lease): run.sequence for run in scheduler.running if not run.sequence.finish}
        seen.update(running.values())
        hit_is_safe = not (cached and scheduler.waiting)  # a refusal evicts all that it can
        preempted = any(sequence.preemptions for sequence in seen)
        if id(lease) in running and len(running) > 1 and hit_is_safe and not preempted:
            with patch.object(engine.cache.pool, "can_allocate", lambda counts: not any(counts)):
                return reserve(lease, *more)
        return reserve(lease, *more)

    return patch.object(engine.cache, "reserve", grudgingly)
