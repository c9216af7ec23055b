"""Responses, messages, embeddings and the other routes, against chat completions and `Engine` on the same weights."""

import json

import numpy as np
import pytest
from pydantic import BaseModel

from tests.server.scripted import scripted
from tests.support.checkpoints import speaking
from tests.support.dialects import SAMPLES

CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "hi"}]
LONG = "Be brief. " * 40


class Flag(BaseModel):
    on: bool


def test_a_seed_gives_the_same_reply_in_every_protocol(server):
    seeded = {"model": "any", "extra_body": {"seed": 5, "temperature": 0.9, "top_k": 40}}
    messages = [{"role": "system", "content": LONG}, *USER]
    chat = server.openai.chat.completions.create(**seeded, messages=messages, max_tokens=12)
    text, usage = chat.choices[0].message.content, chat.usage
    response = server.openai.responses.create(**seeded, instructions=LONG, input="hi", max_output_tokens=12)
    assert (response.output_text, response.status) == (text, "incomplete")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (usage.prompt_tokens, 12)
    assert response.usage.input_tokens_details.cached_tokens >= 320
    with server.anthropic.messages.stream(**seeded, system=LONG, messages=USER, max_tokens=12) as stream:
        assert "".join(stream.text_stream) == text
        message = stream.get_final_message()
    assert message.stop_reason == "max_tokens" and message.usage.cache_read_input_tokens >= 320
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == usage.prompt_tokens


def test_an_agents_changing_billing_line_and_later_system_messages_keep_the_cache(server):
    messages, before = [{"role": "user", "content": "Start."}], 0
    for turn in range(3):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}]
        system += [{"type": "text", "text": "Work. " * 60, "cache_control": {"type": "ephemeral"}}]
        usage = server.post("/v1/messages", system=system, messages=messages, max_tokens=1)["usage"]
        assert before - 16 < usage["cache_read_input_tokens"] <= before
        before = usage["input_tokens"] + usage["cache_read_input_tokens"]
        messages += [{"role": "assistant", "content": "Done."}, {"role": "system", "content": f"Turn {turn}."}, *USER]


def test_schemas_in_every_protocol(server):
    seeded = {"model": "any", "extra_body": {"seed": 1}}
    chat = server.openai.chat.completions.parse(**seeded, messages=USER, response_format=Flag).choices[0].message.parsed
    assert chat == server.openai.responses.parse(**seeded, input="hi", text_format=Flag).output_parsed
    assert (
        chat
        == server.anthropic.messages.parse(**seeded, messages=USER, max_tokens=99, output_format=Flag).parsed_output
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": {"const": "x"}}},
        {"structured_outputs": {"regex": '"x"', "choice": None}},
        {"structured_outputs": {"choice": ['"x"']}},
        {"structured_outputs": {"grammar": r'root ::= "\"x\""'}},
        {"guided_json": '{"const": "x"}'},
        {"guided_regex": '"x"'},
        {"guided_choice": ['"x"']},
        {"guided_grammar": r'start: "\"x\""'},
        {"json_schema": '{"const": "x"}', "regex": ""},
        {"ebnf": r'root ::= "\"x\""'},
        {"response_format": {"type": "structural_tag", "format": {"type": "const_string", "value": '"x"'}}},
    ],
)
def test_every_spelling_of_a_constraint(server, fields):
    assert server.post(CHAT, messages=USER, **fields)["choices"][0]["message"]["content"] == '"x"'
    assert server.post("/v1/completions", prompt="hi", **fields)["choices"][0]["text"] == '"x"'


def test_a_json_object(server, tiny):
    closers = dict.fromkeys(map(str, tiny().tokenizer.encode('"}', add_special_tokens=False)), 6)
    asked = {"messages": USER, "response_format": {"type": "json_object"}, "n": 4, "seed": 0, "logit_bias": closers}
    choices = server.post(CHAT, **asked)["choices"]
    assert all(isinstance(json.loads(choice["message"]["content"]), dict) for choice in choices)


def test_a_required_call_is_enforced_on_a_model_that_knows_no_tools(server):
    schema = Flag.model_json_schema() | {"additionalProperties": False}
    tools = [{"name": name, "input_schema": schema} for name in ("lamp", "fan")]
    asked = {"model": "any", "messages": USER, "max_tokens": 150, "tools": tools, "extra_body": {"seed": 0}}
    [named] = server.anthropic.messages.create(**asked, tool_choice={"type": "tool", "name": "fan"}).content
    assert named.name == "fan" and Flag(**named.input)
    message = server.anthropic.messages.create(**asked, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert message.stop_reason == "tool_use" and [block.type for block in message.content] == ["tool_use"]


def test_token_ids_and_prompt_logprobs(server, tiny):
    asked = {"messages": USER, "max_tokens": 5, "seed": 1, "return_token_ids": True, "prompt_logprobs": 2}
    whole = server.post(CHAT, **asked, logprobs=True, top_logprobs=1)
    [choice], prompt = whole["choices"], whole["prompt_token_ids"]
    streamed = [event["choices"][0] for event in server.events(CHAT, **asked)]
    assert [token for part in streamed for token in part.get("token_ids", [])] == choice["token_ids"]
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [1] * 5
    assert whole["prompt_logprobs"][0] is None
    for token, entry, row in zip(prompt[1:], whole["prompt_logprobs"][1:], tiny().logprobs(prompt)[:-1], strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=1e-3)
        assert entry[str(int(row.argmax()))]["rank"] == 1 and len(entry) in (2, 3)


def test_what_sglangs_benchmark_sends_beside_its_prompt(server):
    idle = {"return_routed_experts": False, "lora_path": "", "image_data": [], "model": "m", "stream_options": {"a": 1}}
    assert server.events("/generate", text="a", sampling_params={"max_new_tokens": 1}, **idle)


def test_embeddings(server, engine):
    texts = ["one", "and two"]
    results = engine.encode(texts)
    ids = server.post("/tokenize", prompt=texts)["tokens"]
    expected = np.array([result["embedding"] for result in results])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for given, form in [(texts, {}), (ids, {"encoding_format": "float"})]:
        reply = server.lenient_openai.embeddings.create(model="any", input=given, **form)
        assert np.array([entry.embedding for entry in reply.data]) == pytest.approx(expected, abs=1e-4)
        assert reply.usage.prompt_tokens == sum(map(len, ids)) and [entry.index for entry in reply.data] == [0, 1]
    assert len(server.openai.embeddings.create(model="any", input=ids[0], encoding_format="float").data) == 1
    assert server.post("/encode", text="one")["embedding"] == pytest.approx(results[0]["embedding"], abs=1e-4)


def test_score(server, engine):
    asked = {"query": "a", "items": ["b", "cd"], "label_token_ids": [5, 6], "apply_softmax": True}
    reply, expected = server.post("/v1/score", **asked), engine.score(**asked)
    assert np.array(reply["scores"]) == pytest.approx(np.array(expected.scores), abs=1e-4)
    assert reply["usage"]["prompt_tokens"] == expected.prompt_tokens and reply["model"] == "tiny/llama é"


def test_tokenize_and_detokenize(server, tiny):
    tokenizer, text = tiny().tokenizer, "é中 " * 400  # longer than the context
    tokens = server.post("/tokenize", prompt=text)
    assert tokens == {"tokens": tokenizer.encode(text), "count": 2401, "max_model_len": 1024}
    assert server.post("/v1/tokenize", prompt="a", add_special_tokens=False)["count"] == 1
    assert server.post("/v1/detokenize", tokens=tokens["tokens"]) == {"text": text, "prompt": text}
    chat = server.post("/tokenize", messages=USER)["tokens"]
    rendered = tokenizer.apply_chat_template(USER, tokenize=False, add_generation_prompt=True)
    assert server.post("/detokenize", tokens=[chat], skip_special_tokens=False)["text"] == [rendered]


@pytest.fixture(scope="module")
def told(tiny):
    with scripted(speaking(tiny(), tokenizer := SAMPLES["hermes"].tokenizer(), "hermes"), tokenizer) as both:
        yield both


def test_a_second_turn_of_responses_with_an_agents_extras(told, caplog):
    script, caller = told
    script.text, foreign = SAMPLES["hermes"].output, ["web_search", "custom", "namespace"]
    tools = [{"type": kind, "name": "foreign"} for kind in foreign] + [{"type": "function", "name": "weather"}]
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Second."}]}, *USER]
    asked = {"model": "any", "instructions": "First.", "tools": tools, "store": False}
    first, opening = caller.openai.responses.create(**asked, input=items), script.prompt
    assert "<|turn|>system\nFirst.\n\nSecond.</s><|turn|>user" in opening and "foreign" not in opening
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Dry."}
    items += [*first.output[:3], {"type": "web_search_call", "id": "1"}, result]
    assert caller.openai.responses.create(**asked, input=items).output_text == first.output_text
    assert script.prompt.startswith(opening + "<think>Rain?</think>Let me look.<tool_call>")
    assert [sum(f"'{kind}'" in line for line in caplog.messages) for kind in foreign] == [1, 1, 1]


def test_messages_think_only_when_asked_and_within_their_budget(told):
    script, caller = told
    script.text, asked = "Hello.", {"model": "any", "messages": USER, "max_tokens": 99}
    assert caller.anthropic.messages.create(**asked).content[0].text == "Hello."
    assert script.prompt.endswith("</think>\n\n") and script.requests[-1].budget is None
    caller.anthropic.messages.create(**asked, thinking={"type": "enabled", "budget_tokens": 33})
    assert script.prompt.endswith("assistant\n") and script.requests[-1].budget.tokens == 33


def test_a_last_assistant_turn_is_continued_to_a_stop_sequence(told):
    script, caller = told
    script.text, messages = " two, three", [*USER, {"role": "assistant", "content": [{"type": "text", "text": "One,"}]}]
    reply = caller.anthropic.messages.create(model="any", messages=messages, max_tokens=99, stop_sequences=[", t"])
    assert script.prompt.endswith("assistant\nOne,")
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" two", "stop_sequence", ", t")


def test_an_image_that_a_tool_returned_does_not_end_an_agents_session(told):
    script, caller = told
    parts = [{"type": "image", "source": {}}, {"type": "tool_reference", "tool_name": "grep"}]
    call, result = (
        {"type": "tool_use", "id": "1", "name": "f", "input": {}},
        {"type": "tool_result", "tool_use_id": "1"},
    )
    messages = [
        *USER,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result | {"content": parts}]},
    ]
    caller.post("/v1/messages", messages=messages, max_tokens=9)
    assert "[image left out: this model reads only text]\ngrep" in script.prompt


def test_log_probabilities_shorten_a_limit_that_nobody_gave(told):
    script, caller = told
    caller.post(CHAT, messages=USER, n=20, logprobs=True, top_logprobs=99)
    assert script.requests[-1].max_tokens + len(script.requests[-1].prompt) == 3_000_000 // (20 * 100)


def test_an_infinity_in_what_is_echoed(told):
    tools = [{"type": "function", "name": "f", "parameters": {"maximum": float("inf")}}]
    assert told[1].post("/v1/responses", input="a", instructions="é", tools=tools)["instructions"] == "é"


def test_reasoning_stays_in_the_text_if_asked(told):
    script, caller = told
    script.text = "<think>Hm</think>Yes"
    reply = caller.post(CHAT, messages=USER, separate_reasoning=False)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": script.text}
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4
