"""An engine that says what it is told to, for formats that no model at hand can write."""

from contextlib import contextmanager

from plait.protocol.limits import Limits
from plait.protocol.messages import Flush, Flushed, Load, Progress, Ready, Submit
from plait.protocol.request import Output
from tests.server.harness import serving
from tests.support.checkpoints import EOS


class Script:
    """A link. Each request gets `text` and an end token, `step` tokens at a time. With no text it gets nothing."""

    def __init__(self, tokenizer):
        self.tokenizer, self.text, self.step, self.requests = tokenizer, "", 1, []

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def start(self, blueprint, deliver):
        self.deliver = deliver
        deliver(
            Ready(Limits(slabs=64, rows=2, step_tokens=512, request_tokens=blueprint.target.spec.context_length), "cpu")
        )

    def proceed(self):
        pass

    def send(self, command):
        if isinstance(command, Flush):
            self.deliver(Flushed(command.key, True))
        for request in command.requests if isinstance(command, Submit) else ():
            self.requests.append(request)
            if self.text is not None:
                self.answer(request, self.text)

    def answer(self, request, text):
        tokens = [*self.tokenizer.encode(text, add_special_tokens=False), EOS][: request.max_tokens]
        ending = "stop" if EOS in tokens else "length"
        for first in range(0, max(len(tokens), 1), self.step):
            finish = ending if first + self.step >= len(tokens) else None
            self.deliver(
                Progress([Output(request.key, tokens[first : first + self.step], [], [], 0, 0, finish)], Load())
            )

    def close(self):
        pass


@contextmanager
def scripted(folder, tokenizer, settings=None, **options):
    script = Script(tokenizer)
    with serving(
        script, settings, model_path=folder, json_model_override_args={"max_position_embeddings": 4096}, **options
    ) as (_, caller):
        yield script, caller
