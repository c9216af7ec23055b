"""Grammars and budgets give the same tokens with every drafter, a step ahead and under preemption."""

import json
import re

import jsonschema
import pytest

from tests.support.checkpoints import random_ids, speaking
from tests.support.cores import OpenEngine, meta
from tests.support.dialects import SAMPLES
from tests.support.drafters import CHAIN, LOOKUP, NEXTN, TREE, assistant, blurred, drafted_by
from tests.support.prediction import PREDICTING, PlainPrediction

TOKENIZER = SAMPLES["hermes"].tokenizer()
ITEM = {"type": "object", "properties": {"k": {"enum": ["aa", "ab", 7]}}, "required": ["k"]}
SCHEMA = {"type": "array", "items": ITEM | {"additionalProperties": False}, "minItems": 2, "maxItems": 2}


def spell(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


NARROW = dict.fromkeys(spell("abc"), 30) | dict.fromkeys(spell(" \n"), -30)
THINKING = spell('abc</think>[{"k":"aa"},{"k":"ab"}]<think>abc')  # which a lookup repeats
ASKED = [
    (spell('[{"k":"aa"},{"k":7}]'), {"json_schema": SCHEMA, "temperature": 0}),
    (random_ids(9), {"regex": "(ab|ba|c){12}", "temperature": 1, "top_k": 2, "frequency_penalty": 0.3}),
    (spell("abcabc"), {"max_new_tokens": 20, "temperature": 1}),
    (THINKING, {"json_schema": SCHEMA, "thinking_budget": 0, "temperature": 1}),
    (THINKING, {"json_schema": SCHEMA, "thinking_budget": 9, "temperature": 1}),
    (THINKING, {"thinking_budget": 6, "max_new_tokens": 15, "temperature": 1}),
]


def answers(folder, pages=None, **options):
    engine = OpenEngine(folder, text=True, max_running_requests=8, chunked_prefill_size=128, **options)
    if pages:
        engine.squeeze(pages)
    params = [{"logit_bias": NARROW, "seed": seed, **own} for seed, (_, own) in enumerate(ASKED)]
    results = engine.generate([prompt for prompt, _ in ASKED], params)
    assert engine.core.overlapped_steps
    return results


@pytest.mark.parametrize(
    ("name", "drafter", "shape"),
    [
        ("llama", "lookup", CHAIN),
        ("qwen3.5", "lookup", {}),
        ("llama", "blurred", CHAIN),
        ("jet-nemotron", "blurred", TREE),
        ("gemma4", "assistant", TREE),
        (PREDICTING[0], "prediction", CHAIN),
    ],
)
def test_drafts_change_no_guided_token(tiny, name, drafter, shape):
    model = PlainPrediction(tiny(name), name) if drafter == "prediction" else tiny(name)
    folder, options = speaking(model, TOKENIZER, "hermes"), {"lookup": LOOKUP, "prediction": NEXTN}.get(drafter)
    options = options or drafted_by(blurred(model) if drafter == "blurred" else assistant(model, name)[0], {})
    plain, drafted = answers(folder), answers(folder, **options, **shape)
    assert [result["output_ids"] for result in drafted] == [result["output_ids"] for result in plain]
    guided = drafted[:2] + drafted[3:]
    assert 0 < sum(meta(guided, "spec_num_correct_drafts")) < sum(meta(guided, "spec_num_proposed_drafts"))
    texts = [result["text"] for result in drafted]
    assert re.fullmatch("(ab|ba|c){12}", texts[1]) and re.fullmatch("[abc]{6}</think>[abc]{8}", texts[5])
    assert re.match(r"</think>\[", texts[3]) and re.match(r"[abc]{9}</think>\[", texts[4])
    for text in (texts[0], *texts[3:5]):
        jsonschema.validate(json.loads(text.rpartition("</think>")[2]), SCHEMA)


def test_the_end_of_a_thought_and_the_first_brace_in_one_step(tiny):
    """The lookup offers what followed in the prompt, where a second brace is not what the grammar allows."""
    engine = OpenEngine(speaking(tiny(), TOKENIZER, "hermes"), text=True, **LOOKUP, **CHAIN)
    params = {"json_schema": ITEM | {"additionalProperties": False}, "thinking_budget": 1, "temperature": 0}
    prompt = spell("<think>a</think>{{ x<think>")
    call = engine.submit([spell("x") + prompt], params | {"logit_bias": NARROW | {spell("a")[0]: 60}}, stream=True)
    steps = []
    while not call.replies[0].finish:
        steps += [call.replies[0].update(output)[0] for output in engine.core.step()]
    assert steps[:2] == ["a", '</think>{"'] and json.loads("".join(steps)[9:]) == {"k": "aa"}


def test_a_preempted_request_keeps_its_place_in_the_grammar(tiny):
    folder = speaking(tiny(), TOKENIZER, "hermes")
    squeezed = answers(folder, pages=8, **LOOKUP, **CHAIN)
    assert [result["output_ids"] for result in squeezed] == [result["output_ids"] for result in answers(folder)]
    assert sum(meta(squeezed[:2] + squeezed[3:], "num_retractions"))


def test_a_step_that_was_planned_beside_the_masks_is_drained_too(tiny):
    engine = OpenEngine(speaking(tiny(), TOKENIZER, "hermes"), text=True)
    [reply] = engine.submit([[1]], {"regex": "a+", "logit_bias": NARROW}, stream=True).replies
    while not engine.core.step():
        pass
    assert engine.core._planned
    engine.core.abort([reply.request.key])
    assert not engine.core.drain() and not engine.core.scheduler.busy and engine.cache.pool.held_bytes == 0
