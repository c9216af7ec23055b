"""Structured output and thinking budgets in `Engine`. The tiny models know no JSON, so only a grammar makes it."""

import json
import re
import shutil
import threading
import time

import jsonschema
import psutil
import pytest

import plait
from plait.text import trial
from tests.support.checkpoints import EOS, TURN, speaking
from tests.support.dialects import SAMPLES
from tests.support.drafters import rewrite_config

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["é", None, 1.5]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
SMALL = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
USER = [{"role": "user", "content": "hi"}]
BAD = [
    ({"json_schema": "{"}, "not valid JSON"),
    ({"json_schema": "[]"}, "must be a JSON object"),
    ({"json_schema": {"type": "thing"}}, "thing"),
    ({"json_schema": {"uniqueItems": True}}, "uniqueItems"),
    ({"json_schema": {"$ref": "other.json"}}, "other.json"),
    ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
    ({"json_schema": {"const": float("nan")}}, "not plain JSON"),
    ({"json_schema": {"const": "x" * 300_000}}, "262,144 characters"),
    ({"regex": "("}, "regex"),
    ({"json_schema": {"pattern": "(?=a)"}}, "look-around"),
    ({"regex": "\ud83d"}, "surrogate"),
    ({"ebnf": "nonsense"}, "neither GBNF"),
    ({"ebnf": "start: missing"}, "missing"),
    ({"ebnf": "start: <|never|>"}, "<|never|>"),
    ({"ebnf": 'start: a\na[stop="b"]: /.*/'}, "stop="),
    ({"ebnf": 'a ::= "a"\n' * 1001}, "1,000 rules"),
    ({"ebnf": "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(9000)) + 'a9000: "a"'}, "too deeply"),
    ({"choice": []}, "choice"),
    ({"structural_tag": {"structures": [{"begin": "a", "end": "b"}], "triggers": ["x"]}}, "none of its triggers"),
    ({"structural_tag": {"format": {"type": "sequence"}}}, "elements"),
    ({"structural_tag": {"format": {"type": "new"}}}, "not supported"),
    ({"regex": "a", "choice": ["a"]}, "both regex and choice"),
    ({"thinking_budget": 5}, "no thoughts"),
]


def samples(engine, count=6, **params):
    results = engine.generate("x", {"max_new_tokens": 300, "seed": 0, "n": count, **params})
    assert all(result["meta_info"]["finish_reason"]["type"] == "stop" for result in results)
    return [result["text"] for result in results]


def workers(kind="masker|trial"):
    children = psutil.Process().children()
    return {child for child in children if re.search(kind, str(child.as_dict(["cmdline"])["cmdline"]))}


def token(tiny, text):
    [only] = tiny().tokenizer.encode(text, add_special_tokens=False)
    return only


@pytest.mark.parametrize("given", [SCHEMA, json.dumps(SCHEMA), "\ufeff" + json.dumps(SCHEMA, indent=1)])
def test_a_json_schema(engine, given):
    texts = samples(engine, json_schema=given, top_k=20)
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"regex": r"^\d{2}/[a-c]+中$"}, r"[0-9]{2}/[a-c]+中"),
        ({"choice": ["yes", 'n"o', "é\n"]}, 'yes|n"o|é\n'),
        ({"ebnf": '\ufeffroot ::= item ("," item)?\r\n\r\nitem ::= [x-z] | "()"\r\n'}, r"([x-z]|\(\))(,([x-z]|\(\)))?"),
        ({"ebnf": 'start: "<" WORD ">"\nWORD: /[a-f]{3}/'}, "<[a-f]{3}>"),
    ],
)
def test_regex_choice_and_ebnf(engine, params, pattern):
    texts = samples(engine, **params)
    assert all(re.fullmatch(pattern, text) for text in texts) and len(set(texts)) > 1


def test_greedy_takes_the_best_token_that_the_grammar_allows(engine, tiny):
    prompt, digits = [5, 6, 7], [token(tiny, digit) for digit in "0123456789"]
    params = {"temperature": 0, "regex": r"\d{8}"}
    result = engine.generate(input_ids=prompt, sampling_params=params, return_logprob=True)
    *output, end = result["output_ids"]
    expected = tiny().logprobs(prompt + output)[len(prompt) - 1 : -1, digits]
    assert output == [digits[best] for best in expected.argmax(-1)] and end == EOS
    reported = [value for value, _, _ in result["meta_info"]["output_token_logprobs"][:-1]]
    assert reported == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)  # the model's own, as without a grammar


def test_requests_without_a_grammar_do_not_notice_those_with_one(engine):
    free = {"max_new_tokens": 20, "seed": 3}
    mixed = engine.generate(["a", "b", "c"], [{"regex": "[ab]{30}"}, free, {"json_schema": SMALL}])
    assert mixed[1]["output_ids"] == engine.generate("b", free)["output_ids"]
    assert re.fullmatch("[ab]{30}", mixed[0]["text"])


@pytest.mark.parametrize("trigger", ["<f", "<|turn|>"])
def test_structural_tags_leave_text_free_until_a_trigger(engine, tiny, trigger):
    tag = {"structures": [{"begin": f"{trigger}=a>", "schema": SMALL, "end": "</f>"}], "triggers": [trigger]}
    liked = dict.fromkeys([TURN] if trigger == "<|turn|>" else [token(tiny, "<"), token(tiny, "f")], 6)
    params = {"structural_tag": json.dumps(tag), "logit_bias": liked, "skip_special_tokens": False, "seed": 1}
    text = engine.generate("x", params | {"max_new_tokens": 300, "min_new_tokens": 300})["text"]
    tagged = re.findall(f"(?s){re.escape(trigger)}(.*?)</f>", text)
    assert len(tagged) > 1 and not text.startswith(trigger * 2)
    assert all(body.startswith("=a>") and json.loads(body[3:]).keys() == {"a"} for body in tagged)


def test_a_structural_tag_as_a_tree_of_formats(engine, tiny):
    def tag(name, content):
        return {"type": "tag", "begin": f"<{name}>", "content": content, "end": "#"}

    words = {"type": "or", "elements": [{"type": "const_string", "value": "a"}, {"type": "regex", "pattern": "[0-9]"}]}
    tags = [tag("w", words), tag("j", {"type": "json_schema", "json_schema": {"enum": [True]}})]
    listed = {"type": "tags_with_separator", "tags": tags, "separator": ",", "at_least_one": True}
    last = {"type": "triggered_tags", "triggers": ["<g"], "at_least_one": True, "stop_after_first": True}
    last["tags"] = [tag("g", {"type": "grammar", "grammar": 'root ::= "z"'})]
    tree = {"type": "sequence", "elements": [tag("t", {"type": "any_text"}), listed, last]}
    texts = samples(engine, structural_tag={"format": tree}, logit_bias={token(tiny, "#"): 5})
    one = r"(<w>[a0-9]#|<j>\s*true\s*#)"
    assert all(re.fullmatch(f"<t>[^#]*#{one}(,{one})*<g>z#", text) for text in texts), texts


def test_a_model_that_prefers_whitespace_still_closes_its_object(engine, tiny):
    blanks = {token(tiny, blank): 100 for blank in " \n\t"}
    for text in samples(engine, json_schema=SMALL, logit_bias=blanks, max_new_tokens=80):
        assert json.loads(text).keys() == {"a"} and re.search(r"\s", text)


def test_a_grammar_overrules_biases_and_limits_on_its_end(engine, tiny):
    barred = {token(tiny, "a"): float("-inf")}
    assert samples(engine, 2, regex="aa", logit_bias=barred, min_new_tokens=9, ignore_eos=True, top_p=0.5) == ["aa"] * 2


def test_every_end_token_is_barred_inside_an_object_and_ends_it_after(tiny, tmp_path):
    ends = [EOS, TURN, token(tiny, "~")]
    folder = rewrite_config(shutil.copytree(tiny().folder, tmp_path / "model"), eos_token_id=ends)
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 4}}, "required": ["a"]}
    with plait.Engine(model_path=folder, dtype="float32", max_total_tokens=1024) as engine:
        for end in ends:
            params = {"json_schema": schema | {"additionalProperties": False}, "logit_bias": {end: 100}, "seed": 0}
            result = engine.generate("x", params)
            assert "a" in json.loads(result["text"]) and result["meta_info"]["finish_reason"]["matched"] == end


@pytest.mark.parametrize(("params", "words"), BAD, ids=[words for _, words in BAD])
def test_a_bad_grammar_is_refused_before_any_stream(engine, params, words):
    with pytest.raises(plait.RequestError, match=re.escape(words)):
        engine.generate("x", params, stream=True)
    assert samples(engine, 2, regex="ok") == ["ok", "ok"]


def test_a_schema_may_ask_to_be_read_leniently(engine):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    assert json.loads(samples(engine, 2, json_schema=schema | {"x-guidance": {"lenient": True}})[0]) in ([], [1])


def test_a_batch_stops_trying_grammars_at_its_first_refusal(engine):
    trials = engine._streams.prepare_for_grammars()
    before = trials.begin.cache_info().misses
    with pytest.raises(plait.RequestError):
        engine.generate(["x"] * 9, [{"regex": f"({number}"} for number in range(9)])
    assert trials.begin.cache_info().misses == before + 1


def test_a_grammar_that_takes_too_long_to_compile_is_refused(engine, monkeypatch):
    monkeypatch.setattr(trial, "MAX_SECONDS", 0.2)
    with pytest.raises(plait.RequestError, match="seconds to compile"):
        engine.generate("x", {"regex": "(a|b)?" * 40_000})
    assert engine._streams.prepare_for_grammars().begin.cache_info().currsize == 0  # it may be tried again


def test_other_requests_run_while_a_grammar_compiles_and_only_its_own_fail_with_its_worker(tiny):
    results, free = [], {"max_new_tokens": 5, "ignore_eos": True}
    before = workers()
    with plait.Engine(model_path=tiny().folder, dtype="float32", device="cpu", max_total_tokens=1024) as engine:

        def ask():
            with pytest.raises(plait.EngineError, match="has ended") as caught:
                engine.generate("x", {"regex": "slow"})
            results.append(caught)

        (waiting := threading.Thread(target=ask)).start()
        while not (started := workers("masker") - before):
            time.sleep(0.001)
        [worker] = started
        worker.suspend()
        assert len(engine.generate("x", free)["output_ids"]) == 5 and not results
        worker.kill()
        waiting.join()
        assert results and samples(engine, 2, regex="again") == ["again"] * 2
        for idle in workers() - before:
            idle.kill()
            while idle.status() != psutil.STATUS_ZOMBIE or idle.num_threads() > 1:
                time.sleep(0.001)
        assert samples(engine, 2, regex="anew") == ["anew"] * 2
    assert workers() == before


@pytest.fixture(scope="module", params=["hermes", "qwen3_coder", "gemma4", "gpt_oss", "markers in plain text"])
def thinker(request, tiny):
    sample = SAMPLES.get(request.param, SAMPLES["deepseek_r1"])
    tokenizer = (sample if request.param in SAMPLES else SAMPLES["plain"]).tokenizer()
    tokenizer.chat_template = sample.template
    folder = speaking(tiny(), tokenizer, request.param.replace(" ", "-"))
    with plait.Engine(model_path=folder, dtype="float32", max_total_tokens=2048) as engine:
        opener, _, inside = engine._frontend.intake.chat.prompt(USER, plait.text.chat.ChatOptions()).frame.thought
        begun = {"role": "assistant", "content": opener + "So"}
        yield lambda params: engine.chat(USER + [begun] * (not inside), params, continue_final_message=not inside)


@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_closes_the_thought_and_an_answer_follows(thinker, tiny, budget):
    endless = {"logit_bias": {token(tiny, "h"): 100}, "max_new_tokens": 60, "temperature": 0}
    assert thinker(endless)["message"] == {"role": "assistant", "content": ""} | dict.fromkeys(
        ("reasoning_content", "reasoning"), "h" * 60
    )
    result = thinker(endless | {"thinking_budget": budget})
    assert result["message"].get("reasoning_content", "") == "h" * budget
    assert result["message"]["content"].endswith("h" * 20)
    assert budget < result["meta_info"]["reasoning_tokens"] <= budget + len("</think>")


def test_the_thought_is_free_and_the_grammar_binds_after_it(thinker, tiny):
    result = thinker({"json_schema": SCHEMA, "thinking_budget": 12, "logit_bias": {EOS: 50}, "seed": 2})
    jsonschema.validate(json.loads(result["message"]["content"]), SCHEMA)
    assert result["message"]["reasoning_content"]
