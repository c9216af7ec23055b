"""Runs the manual's Python and shell examples as they are written, but for the flags in `ADDED` and these rules.

| example                                                  | what happens                                             |
|----------------------------------------------------------|----------------------------------------------------------|
| a model in `REAL`                                        | its real weights                                         |
| any other model                                          | a tiny random one stands in, as a folder of that name    |
| `plait serve`                                            | starts on a free port, answers a request and stops       |
| `curl`, and Python that calls port 30000                 | goes to one shared server                                |
| a `plait` command with one of `SEVERAL_DEVICES`          | its flags are checked, and it ends before it loads       |
| `plait bench`, `python benchmarks/...`: minutes, or GPUs | its flags are parsed                                     |
| `serve run`                                              | the application is built                                 |
| `make`, `python -m tests...`                             | the target or the module is looked for                   |
| Python that imports Ray                                  | its imports run; tests/cluster runs the like on clusters |
| a program in `NOT_RUN`                                   | nothing                                                  |

Any other program fails the test. A block of Python may use the names in `given`, and those of the blocks above it.
"""

import argparse
import ast
import json
import re
import runpy
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
import typer

import plait
from plait.cli.main import app, run
from plait.engine.link import ThreadLink
from tests.manual.pages import PAGES, ROOT, blocks, commands
from tests.server.harness import Caller, serving
from tests.support.checkpoints import EOS, SMOL, VOCABULARY
from tests.support.drafters import assistant, rewrite_config
from tests.support.prediction import PlainPrediction

pytestmark = pytest.mark.hub

REAL = (SMOL, "sentence-transformers/all-MiniLM-L12-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
SEVERAL_DEVICES = r"--(tp-size|dp-size) (?!1\b)|--ray-address"
NOT_RUN = {
    "pip": "it takes minutes; tests/test_package.py builds a wheel and runs it",
    "git": "it needs the repository's address",
    "docker": "it needs Docker's engine",
    "jq": "plait does not depend on it",
    "lm_eval": "likewise; tests/server sends its requests",
    "pytest": "these are the tests",
}
ADDED = {
    "serve": ("--host=127.0.0.1", "--port=0"),
    **dict.fromkeys(("generate", "chat"), ("--max-tokens=8",)),  # a random model may never stop
}
ADDRESS = "http://127.0.0.1:30000"
SHARED = {"model_path": SMOL, "max_total_tokens": 1024, "preferred_sampling_params": {"temperature": 0}}
HUB_ID = r"(?<![\w/.:-])(?!docs/|tests/|benchmarks/|application/)[A-Za-z][\w-]*/[A-Za-z][\w.-]*(?![\w/])"
REQUEST = {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}}
FILES = {
    "requests.jsonl": json.dumps(REQUEST),
    "in.jsonl": '"Name a colour."',
    "reviews.csv": "review\nIt works.\n",
    "story.txt": "Once upon a time",
    "typed": "What is the capital of France?\n",
}


class Checked(Exception):
    """Ends an example that is not run to its end."""


def stop(*_, **__):
    raise Checked


@pytest.fixture(scope="module")
def server():
    with serving(ThreadLink(), **SHARED, dtype="auto") as (_, caller):
        yield caller


@pytest.fixture(scope="module")
def shared_engine():
    with plait.Engine(**SHARED) as engine:
        yield engine


@pytest.fixture(scope="module")
def stand_in(tiny, tmp_path_factory):
    """Gives a tiny model that can do what the examples ask of the named one."""

    def folder_for(name):
        if name.endswith("-assistant"):
            return assistant(tiny("gemma4"), "gemma4")[0]
        if "gemma-4" in name:
            return tiny("gemma4").folder
        if "Qwen3.5" in name:
            return rewrite_config(PlainPrediction(tiny("qwen3.5"), "qwen3.5").folder, mtp_num_hidden_layers=1)
        if "gpt2" in name:
            shape = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=2, eos_token_id=EOS)
            transformers.GPT2LMHeadModel(shape).save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
            tiny().tokenizer.save_pretrained(folder)
            return folder
        return tiny(by_four=True).folder

    return folder_for


@pytest.fixture
def folder(page, stand_in, tmp_path, monkeypatch):
    """The working folder, with the files and models that the page names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("PLAIT_ALLOW_LONGER_CONTEXT", "1")  # than a tiny model's
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("model").symlink_to(stand_in("model"))
    for language, _, text in blocks(page):
        if language == "yaml":
            Path("launch.yaml").write_text(text)
    texts = [text for language, _, text in blocks(page) if language in ("sh", "python", "yaml")]
    for name in set(re.findall(HUB_ID, "".join(texts))) - set(REAL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(stand_in(name))


def examples(page):
    return [block for block in blocks(page) if block[0] in ("sh", "python")]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)))
def test_examples(page, folder, server, shared_engine):
    given = {"plait": plait, "engine": shared_engine, "client": server.openai}
    names = dict(given)
    for language, line, text in examples(page):
        text = text.replace(ADDRESS, server.url)
        if language == "python":
            run_python(ast.parse("\n" * (line - 1) + text), page, names)
            if names["engine"] is not shared_engine:
                names["engine"].shutdown()
            names |= given
        else:
            for words in commands(text):
                with pytest.MonkeyPatch.context() as patch, open("typed") as typed:
                    patch.setattr(sys, "stdin", typed)
                    run_command(words, patch)


@pytest.mark.parametrize("page", PAGES)
def test_no_example_hides_under_another_label(page):
    for language, line, text in blocks(page):
        assert language in ("sh", "python", "yaml", "json", "text", ""), f"line {line}"
        assert language == "sh" or not re.match(r"(\$ )?(plait|curl|python) ", text), f"line {line}"


def run_python(tree, page, names):
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    if any(re.match(r"\w+ ray\b", ast.unparse(node)) for node in imports):
        tree.body = imports
    exec(compile(tree, ROOT / page, "exec"), names)


def run_command(words, patch):
    while "=" in words[0]:
        patch.setenv(*words.pop(0).split("=", 1))
    match words:
        case ["printf", text, "|", *rest]:
            Path("piped").write_text(text.replace(r"\n", "\n"))
            run_command([*rest, "<", "piped"], patch)
        case [*rest, "<", name]:
            with open(name) as piped:
                patch.setattr(sys, "stdin", piped)
                run_command(rest, patch)
        case ["plait", "bench", *flags]:
            typer.main.get_command(app).commands["bench"].make_context("bench", flags)
        case ["plait", *rest]:
            run_plait(rest, patch)
        case ["curl", *rest]:
            assert any(word.startswith("http://127.0.0.1:") for word in rest)
            subprocess.run(["curl", "--silent", "--show-error", "--fail", *rest], check=True)
        case ["python", script, *flags] if script.startswith("benchmarks/"):
            parse_benchmark(ROOT / script, flags, patch)
        case ["python", "-m", module, *_] if module.startswith("tests."):
            assert find_spec(module)
        case ["serve", "run", path, *arguments]:
            module, function = path.split(":")
            getattr(import_module(module), function)(dict(word.split("=", 1) for word in arguments))
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case [program, *_]:
            assert program in NOT_RUN, f"No rule says how to run: {' '.join(words)}"


def run_plait(words, patch):
    if words[0] != "inspect" and re.search(SEVERAL_DEVICES, " ".join(words)):
        for loader in ("server.lifecycle.serve", "cluster.local.serve", "cluster.data.answer_on_ray"):
            patch.setattr(f"plait.{loader}", stop)
        with pytest.raises(Checked):
            run(words)
        return
    answered = []

    def ask_once(listener, *_):
        headers = {"x-api-key": "$KEY"}  # as no shell has replaced it
        body = {"prompt": "Hello", "max_tokens": 3}
        answered.append(Caller(listener.url).http.post("/v1/completions", json=body, headers=headers).status_code)

    patch.setattr("plait.server.lifecycle.watch", ask_once)
    for module in ("server.lifecycle", "batch.worker"):  # which spares each engine torch's import
        patch.setattr(f"plait.{module}.ProcessLink", lambda _: ThreadLink())
    assert run([*words, *ADDED.get(words[0], ())]) == 0, words
    assert answered == [200] * (words[0] == "serve")


def parse_benchmark(script, flags, patch):
    found = re.search(r"\.(parse_(known_)?args)\(", script.read_text())
    assert found, "Without a parser it would be run."
    parse = getattr(argparse.ArgumentParser, found[1])
    patch.setattr(argparse.ArgumentParser, found[1], lambda parser, *_: stop(parse(parser, flags)))
    patch.syspath_prepend(script.parent)
    with pytest.raises(Checked):
        runpy.run_path(str(script), run_name="__main__")
