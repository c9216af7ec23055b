"""Each family's thoughts and calls through each protocol and its official client, from scripted tokens."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from plait.engine import streams
from tests.server.scripted import scripted
from tests.support.checkpoints import speaking
from tests.support.dialects import SAMPLES, TEXT, THOUGHT, TOOLS

USER = [{"role": "user", "content": "Weather?"}]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": tool["name"], "input_schema": tool.get("parameters", {})} for tool in FLAT_TOOLS]
THINKS = {"type": "adaptive"}
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module", params=SAMPLES)
def family(request, tiny):
    sample = SAMPLES[request.param]
    with scripted(speaking(tiny(), tokenizer := sample.tokenizer(), request.param), tokenizer) as (script, caller):
        yield sample, script, caller


@pytest.fixture(autouse=True)
def unmerged(monkeypatch):
    """A script is written at once, so its tokens would all come as one update."""
    updates = streams.Streams.async_updates
    monkeypatch.setattr(streams.Streams, "async_updates", lambda self, replies: updates(self, replies, merged=False))


def expected(sample):
    parts = sample.call_parts
    calls = [(name.text, json.loads(arguments.text)) for name, arguments in zip(parts[::2], parts[1::2], strict=True)]
    return THOUGHT.text if sample.thought else None, TEXT.text, calls


def in_history(script, sample):
    return "Zürich" in script.prompt and "It rains." in script.prompt and "None" not in script.prompt


def test_chat(family):
    sample, script, caller = family
    script.text, script.step, asked = sample.output, 1, {"model": "any", "messages": USER, "tools": TOOLS, "n": 2}
    whole = caller.openai.chat.completions.create(**asked)
    chunks = list(caller.openai.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        message = choice.message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert (getattr(message, "reasoning_content", None), message.content, calls) == expected(sample)
        assert getattr(message, "reasoning", None) == expected(sample)[0] and choice.finish_reason == "tool_calls"
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["tool_calls"]
        assert "".join(part.delta.content or "" for part in own) == message.content
        assert "".join(getattr(part.delta, "reasoning", "") for part in own) == getattr(message, "reasoning", "")
        for index, call in enumerate(message.tool_calls):
            first, *later = [d for part in own for d in part.delta.tool_calls or () if d.index == index]
            assert first.id and (first.type, first.function.name) == ("function", call.function.name)
            assert "".join(delta.function.arguments for delta in later) == call.function.arguments
            assert not any(delta.id or delta.function.name for delta in later)
    assert whole.usage == chunks[-1].usage
    assert bool(whole.usage.completion_tokens_details.reasoning_tokens) == bool(sample.thought)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "It rains."} for call in message.tool_calls]
    caller.openai.chat.completions.create(**asked | {"messages": [*USER, message.model_dump(), *results]})
    assert in_history(script, sample)


def test_messages(family):
    sample, script, caller = family
    script.text, script.step = sample.output, 3
    asked = {"model": "any", "max_tokens": 999, "messages": USER, "tools": ANTHROPIC_TOOLS}
    asked |= {"thinking": THINKS} if sample.thought else {}
    whole = caller.anthropic.messages.create(**asked)
    with caller.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        *thoughts, text = [block for block in message.content if block.type != "tool_use"]
        calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
        assert (thoughts[0].thinking if thoughts else None, text.text, calls) == expected(sample)
        assert message.stop_reason == "tool_use" and all(thought.signature for thought in thoughts)
    assert whole.usage == streamed.usage

    used = [block.id for block in whole.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": key, "content": "It rains."} for key in used]
    asked["messages"] = [*USER, {"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    counted = caller.anthropic.messages.count_tokens(**{key: asked[key] for key in asked if key != "max_tokens"})
    assert caller.anthropic.messages.create(**asked).usage.input_tokens == counted.input_tokens
    assert in_history(script, sample)


def test_responses(family):
    sample, script, caller = family
    script.text, script.step, asked = sample.output, 2, {"model": "any", "input": USER, "tools": FLAT_TOOLS}
    whole = caller.openai.responses.create(**asked)
    with caller.openai.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thoughts = [item.content[0].text for item in response.output if item.type == "reasoning"] or [None]
        calls = [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]
        assert (*thoughts, response.output_text, calls) == expected(sample) and response.status == "completed"

    events = caller.named_events("/v1/responses", **asked)
    assert [RESPONSE_EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == events[-1]["response"][
        "output"
    ]
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        stages = [event["type"].removeprefix("response.") for event in own if "delta" not in event]
        inner = (
            ["content_part.added", f"{item['content'][0]['type']}.done", "content_part.done"]
            if "content" in item
            else ["function_call_arguments.done"]
        )
        assert stages == ["output_item.added", *inner, "output_item.done"]
        assert "".join(event.get("delta", "") for event in own) == (item.get("arguments") or item["content"][0]["text"])

    called = [item.call_id for item in whole.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": key, "output": "It rains."} for key in called]
    caller.openai.responses.create(**asked | {"input": [*USER, *whole.output, *results]})
    assert in_history(script, sample)


def test_a_limit_inside_a_call_is_not_a_call_to_run(family):
    sample, script, caller = family
    script.text, script.step = sample.output, 5
    limit = len(script.tokenizer.encode(sample.output.partition("rich")[0], add_special_tokens=False))
    chat = {"messages": USER, "tools": TOOLS, "max_tokens": limit}
    assert caller.post("/v1/chat/completions", **chat)["choices"][0]["finish_reason"] == "length"
    assert caller.events("/v1/chat/completions", **chat)[-1]["choices"][0]["finish_reason"] == "length"
    stopped = caller.post("/v1/chat/completions", **chat | {"max_tokens": None, "stop": "rich"})["choices"][0]
    assert stopped["finish_reason"] == "stop" and "rich" not in str(stopped["message"])
    asked = {"model": "any", "max_tokens": limit, "messages": USER, "tools": ANTHROPIC_TOOLS}
    assert caller.anthropic.messages.create(**asked, thinking=THINKS).stop_reason == "max_tokens"
    response = caller.openai.responses.create(model="any", input=USER, tools=FLAT_TOOLS, max_output_tokens=limit)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[-1].status == "incomplete"
