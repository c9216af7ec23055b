import pytest

from tests.server.harness import Server


@pytest.fixture(scope="package")
def server(tiny):
    options = {"dtype": "float32", "max_total_tokens": 4096, "chunked_prefill_size": 64}
    with Server(tiny().folder, served_model_name="tiny/llama é", **options) as running:
        yield running.ready()
        assert running.log == ""  # no traceback, and nothing that a client sent
