"""The main job: real weights, default options, the official clients with their strict types."""

import json

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict

from tests.server.harness import Server
from tests.support.checkpoints import SMOL

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:deprecated")]

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": SMOL, "extra_body": {"temperature": 0}}


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: str


class Report(BaseModel):
    """This model never learnt tools, and left alone it repeats its call. A schema shows that it read the result."""

    model_config = ConfigDict(extra="forbid")
    degrees: int


TOOL = {"name": "weather", "description": "The weather in a city."}


@pytest.fixture(scope="module")
def server():
    with Server(SMOL) as running:
        yield running.ready()
        assert running.log == ""


def test_chat_and_completions(server):
    client, asked = server.openai, {**GREEDY, "messages": FRANCE, "max_tokens": 40}
    [model], [choice] = client.models.list(), client.chat.completions.create(**asked, logprobs=True).choices
    assert model.id == SMOL and "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert "".join(entry.token for entry in choice.logprobs.content[:-1]) == choice.message.content
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in streamed.choices[0].message.content and streamed.usage.prompt_tokens_details.cached_tokens > 0
    assert client.completions.create(**GREEDY, prompt="one, two, three,", stop=" six").choices[0].text == " four, five,"


def test_a_schema_in_each_protocol(server):
    asked = [{"role": "user", "content": "Which city is the capital of France? Answer in JSON."}]
    chat = server.openai.chat.completions.parse(**GREEDY, messages=asked, response_format=Place, max_tokens=30)
    with server.openai.responses.stream(**GREEDY, input=asked, text_format=Place, max_output_tokens=30) as stream:
        response = stream.get_final_response()
    message = server.anthropic.messages.parse(**GREEDY, messages=asked, output_format=Place, max_tokens=30)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output == Place(city="Paris")


def test_a_tool_loop_with_openais_client(server):
    tools = [{"type": "function", "function": {**TOOL, "parameters": Place.model_json_schema()}}]
    asked = {**GREEDY, "tools": tools, "max_tokens": 40, "parallel_tool_calls": False}
    [choice] = server.openai.chat.completions.create(**asked, messages=WEATHER, tool_choice="required").choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and json.loads(call.function.arguments) == {"city": "Paris"}
    messages = [*WEATHER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees"}]
    last = {"messages": messages, "tool_choice": "none", "extra_body": {"guided_json": Report.model_json_schema()}}
    [answer] = server.openai.chat.completions.create(**asked | last, temperature=0).choices
    assert answer.message.tool_calls is None and json.loads(answer.message.content)["degrees"] == 23


def test_a_tool_loop_with_anthropics_client(server):
    asked = {**GREEDY, "tools": [{**TOOL, "input_schema": Place.model_json_schema()}], "max_tokens": 40}
    named = {"type": "tool", "name": "weather"}
    with server.anthropic.messages.stream(**asked, messages=WEATHER, tool_choice=named) as stream:
        [call] = (message := stream.get_final_message()).content
    assert (message.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny, 23 degrees"}
    messages = [*WEATHER, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    answer = server.anthropic.messages.parse(
        **asked, messages=messages, tool_choice={"type": "none"}, output_format=Report
    )
    assert (answer.stop_reason, answer.parsed_output.degrees) == ("end_turn", 23)


def test_embeddings(server):
    texts = ["The cat sat on the mat.", "A cat sits on a mat.", "def main(argv):"]
    data = server.openai.embeddings.create(model=SMOL, input=texts, encoding_format="float").data
    cat, same, other = np.array([entry.embedding for entry in data])
    assert cat @ cat == pytest.approx(1, abs=1e-4) and cat @ same > cat @ other
