"""Whatever its arguments, a call gives a result or a RequestError, and the request beside it does not notice.

`FUZZ=100` runs 100 times as many examples, and new ones each time.
"""

from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st

import plait
from plait.protocol.params import ALIASES
from tests.support.checkpoints import SHAPE, VOCABULARY, greedy
from tests.support.fuzzing import fuzzed

fuzz = fuzzed(40)

EDGES = [2**31, 2**63 - 1, 2**63, -(2**63), 2**64, 10**400, 5e-324, 1e-46, 1e38, 1e300, "\ud83d", "\0", b"a"]
ARRAYS = [np.zeros(0), np.arange(2), np.ones((2, 2), int), np.ones((2, 0)), np.array(1), np.array(["a"]), np.float32(1)]
ODD = [torch.tensor([5, 6]), torch.tensor(1), torch.ones(2, device="meta"), range(3), range(10**12), {5}, object(), int]
junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(EDGES + ARRAYS + ODD),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=2) | st.integers() | st.none(), inner, max_size=2)
    ),
    max_leaves=4,
)
token, text, flag = st.integers(0, VOCABULARY - 1), st.text(max_size=6), st.booleans()
ids, texts = st.lists(token, min_size=1, max_size=20), st.lists(text, max_size=3)
embeds = st.builds(np.full, st.tuples(st.integers(0, 3), st.just(SHAPE["hidden_size"])), st.floats(-65504, 65504))
message = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "system", "tool"]), "content": text})
PARAMS = {
    **dict.fromkeys(["max_new_tokens", "min_new_tokens", "thinking_budget"], st.integers(0, 9)),
    **dict.fromkeys(["top_p", "min_p"], st.floats(0, 1)),
    **dict.fromkeys(["frequency_penalty", "presence_penalty"], st.floats(-2, 2)),
    **dict.fromkeys(["ignore_eos", "no_stop_trim", "skip_special_tokens"], flag),
    **dict.fromkeys(["stop", "choice"], texts),
    **dict.fromkeys(["stop_regex", "regex"], st.text("ab.*+(|)[]{}2^$\\", max_size=4)),
    "n": st.integers(1, 3),
    "temperature": st.floats(0, 1e6),
    "top_k": st.integers(-1),
    "repetition_penalty": st.floats(0, 2),
    "sampling_seed": st.integers(-(2**63), 2**63),
    "stop_token_ids": ids | st.just(list(range(VOCABULARY))),
    "logit_bias": st.dictionaries(token, st.floats()) | st.just(dict.fromkeys(range(VOCABULARY), -np.inf)),
    "json_schema": st.just({"type": "integer"}),
}
PARAMS |= {alias: PARAMS[name] for alias, name in ALIASES.items()}


@st.composite
def arguments(draw, required, optional):
    """Mostly sound, so that many calls get as far as the model. A third have junk in one place."""
    names = [*required, *draw(st.lists(st.sampled_from(list(optional)), max_size=4, unique=True))]
    values = {name: draw((optional | required)[name]) for name in names}
    if draw(st.integers(0, 2)) == 2:
        values[draw(st.sampled_from([*required, *optional]))] = draw(junk)
    return values


SHARED = {"priority": st.integers(-(2**63), 2**63), "cache_salt": text}
KEYWORDS = SHARED | {
    **dict.fromkeys(["stream", "return_text_in_logprobs"], flag),
    "logprob_start_len": st.integers(-1, 3),
    "top_logprobs_num": st.integers(0, VOCABULARY),
    "token_ids_logprob": ids,
    "rid": text,
}
USUAL = {"sampling_params": arguments({"max_new_tokens": st.integers(0, 9)}, PARAMS), "return_logprob": flag}
PROMPTS = [{"prompt": text | texts}, {"input_ids": ids | st.lists(ids, max_size=2)}, {"input_embeds": embeds}]
CHAT = dict.fromkeys(["add_generation_prompt", "continue_final_message", "tools", "chat_template_kwargs"], st.none())
CALLS = {
    "generate": st.one_of([arguments(USUAL | prompt, KEYWORDS | {"input_ids": st.none()}) for prompt in PROMPTS]),
    "chat": arguments(USUAL | {"messages": st.lists(message, min_size=1, max_size=2)}, KEYWORDS | CHAT),
    "encode": st.one_of(
        [arguments(prompt, SHARED | {"truncate": flag, "dimensions": st.none()}) for prompt in PROMPTS]
    ),
    "score": st.one_of(
        arguments(pair | {"label_token_ids": ids}, SHARED | {"apply_softmax": flag, "item_first": flag})
        for pair in ({"query": text, "items": texts}, {"query": ids, "items": st.lists(ids, max_size=2)})
    ),
}


@pytest.fixture(scope="module")
def drafting(tiny):
    options = {"context_length": 64, "max_total_tokens": 256, "speculative_algorithm": "NGRAM"}
    with plait.Engine(tiny().folder, dtype="float32", **options) as engine:
        yield engine, engine.generate(None, greedy(6), [5, 6])["output_ids"]


@pytest.mark.parametrize("name", CALLS)
@fuzz
@given(data=st.data())
def test_any_arguments(drafting, name, data):
    (engine, expected), keywords = drafting, data.draw(CALLS[name])
    neighbour = engine.generate(None, greedy(6), [5, 6], stream=True)
    next(neighbour)
    with suppress(plait.RequestError):
        answer = getattr(engine, name)(**keywords)
        event("answered")
        for result in [] if name in ("encode", "score") else [answer] if isinstance(answer, dict) else answer:
            assert all(0 <= token < VOCABULARY for token in result["output_ids"])
    assert list(neighbour)[-1]["output_ids"] == expected
