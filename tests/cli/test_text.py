"""plait generate and plait chat, against transformers."""

import io
import sys

import pytest
import torch

from plait import RequestError
from plait.cli import terminal, text

GREEDY = ["MODEL", "--temperature", "0", "--max-tokens", "8"]


def written(checkpoint, ids):
    output = checkpoint.model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
    return checkpoint.tokenizer.decode(output, skip_special_tokens=True)


def answers(checkpoint, *questions, system=None):
    """Each on its own line, as one conversation."""
    messages, lines = [{"role": "system", "content": system}] if system else [], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        ids = checkpoint.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        messages.append({"role": "assistant", "content": written(checkpoint, ids)})
        lines += messages[-1]["content"] + "\n"
    return lines


def test_generate_applies_the_template_unless_told_not_to(command, tiny):
    raw = written(tiny(), tiny().tokenizer.encode("Why?")) + "\n"
    plain, briefly = answers(tiny(), "Why?"), answers(tiny(), "Why?", system="Be brief.")
    assert len({raw, plain, briefly}) == 3
    assert command("generate", *GREEDY, "Why?") == (0, plain, "")
    assert command("generate", *GREEDY, "--system", "Be brief.", "Why?") == (0, briefly, "")
    assert command("generate", *GREEDY, "--raw", "Why?") == (0, raw, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_read_a_pipe_in_any_common_encoding(command, tiny, encoding):
    piped = "où?\r\n中文".encode(encoding)
    assert command("generate", *GREEDY, "-", piped=piped) == (0, answers(tiny(), "où?\n中文"), "")
    assert command("chat", *GREEDY, piped=piped) == (0, answers(tiny(), "où?", "中文"), "")


def test_sampling_flags_act_as_in_the_library(command, engine):
    params = {"max_new_tokens": 30, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.02, "seed": 4}
    params["repetition_penalty"] = 1.3
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in params.items()]
    expected = engine.chat([{"role": "user", "content": "hi"}], params)["text"]
    assert command("generate", "MODEL", *flags, "hi") == (0, expected + "\n", "")
    stop = next(character for character in expected[5:] if character.isalnum())
    stopped = command("generate", "MODEL", *flags, "--stop", "never", "--stop", stop, "hi")
    assert stopped == (0, expected.partition(stop)[0] + "\n", "")


def test_chat_remembers_until_reset_and_leaves_on_exit(command, tiny):
    expected = answers(tiny(), "one", "two", "three", system="Hm.") + answers(tiny(), "two", system="Hm.")
    piped = b"one\n\ntwo\nthree\n/reset\ntwo\n/exit\nunread\n"
    assert command("chat", *GREEDY, "--system", "Hm.", piped=piped) == (0, expected, "")
    assert command("chat", *GREEDY) == (0, "", "")


def test_a_refused_turn_ends_a_script_but_not_a_talk(command, tiny):
    lines = f"one\n{'x' * 2000}\ntwo\n"
    status, output, errors = command("chat", *GREEDY, piped=lines.encode())
    assert (status, output) == (1, answers(tiny(), "one")) and "maximum context length" in errors
    status, output, errors = command("chat", *GREEDY, typed=lines)
    assert (status, output.replace("> ", "")) == (0, answers(tiny(), "one", "two").replace("> ", ""))
    assert "maximum context length" in errors


def test_ctrl_c_cuts_a_typed_turn_short_and_ends_anything_else(command, monkeypatch):
    shown = []

    def interrupt(piece):
        shown.append(piece)
        raise KeyboardInterrupt

    monkeypatch.setattr(text, "print_text", interrupt)
    assert (command("chat", *GREEDY, typed="one\ntwo\n")[0], len(shown)) == (0, 2)
    assert command("chat", *GREEDY, piped=b"one\ntwo\n") == (130, "", "")
    assert command("generate", *GREEDY, "one") == (130, "", "")


@pytest.mark.parametrize(
    ("on_terminal", "encoding", "expected"),
    [(False, "utf-8", "é\x1b[2J\r\n\t"), (True, "utf-8", "é\\x1b[2J\n\t"), (False, "ascii", "\\xe9\x1b[2J\r\n\t")],
)
def test_a_models_text_stays_text(monkeypatch, on_terminal, encoding, expected):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    stream.isatty = lambda: on_terminal
    monkeypatch.setattr(sys, "stdout", stream)
    terminal.print_text("é\x1b[2J\r\n\t")
    assert stream.buffer.getvalue().decode(encoding) == expected


def test_a_closed_input_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(RequestError, match="closed"):
        next(terminal.input_lines())


def test_output_that_cannot_be_written(command, monkeypatch):
    def full(text):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("plait.cli.text.print_text", full)
    assert command("generate", "MODEL", "--max-tokens", 1, "hi") == (
        1,
        "",
        "error: [Errno 28] No space left on device\n",
    )
