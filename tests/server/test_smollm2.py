"""The main job: real weights, default options, the official client."""

import pytest

from tests.server.harness import Server
from tests.support.checkpoints import SMOL


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_real_model_answers_the_official_client():
    with Server(SMOL) as server:
        client = server.ready().openai
        [model] = client.models.list()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        asked = {"model": model.id, "messages": messages, "temperature": 0, "max_tokens": 40}
        [choice] = client.chat.completions.create(**asked).choices
        assert model.id == SMOL and "Paris" in choice.message.content and choice.finish_reason == "stop"
        with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
        assert "Paris" in streamed.choices[0].message.content
        assert streamed.usage.prompt_tokens_details.cached_tokens > 0
        counted = client.completions.create(model=SMOL, prompt="one, two, three,", temperature=0, stop=" six")
        assert counted.choices[0].text == " four, five,"
        assert server.log == ""
