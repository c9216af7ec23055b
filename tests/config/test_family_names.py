"""A family is named in its own files, and nothing else in the source knows of it."""

import ast
import re
from pathlib import Path

import plait
from plait.config.families import all_families

SOURCE = Path(plait.__file__).parent
OWN = ("config/families/", "models/")
USERS_WORDS = ("text/dialects/",)  # users pick a format of thoughts and calls by its name, on any model
# Words that others chose, in files and options that plait has to read, for things that any family may have.
EXCEPTIONS = {
    ("config/rope.py", "llama3"): "a rope type",
    ("config/kinds.py", "deepseek_sparse_attention"): "a word in layer_types",
    ("config/kinds.py", "jet"): "a word in layer_types",
    ("config/pooling.py", "sentence_bert_config"): "a file of sentence-transformers'",
    ("config/source.py", "sentence_bert_config"): "the same",
    ("config/describe.py", "mistral"): "the reader of params.json, which names no architecture",
    **{("config/drafter.py", name): "vLLM's name of a method" for name in ("DEEPSEEK", "GLM4_MOE", "QWEN3_NEXT")},
    ("config/drafter.py", "QWEN3_5"): "the same",
    ("config/source.py", "Qwen"): "an example of a hub id",
    ("config/source.py", "Qwen3"): "the same",
}


def code_of(path):
    """Without comments and docstrings, which may give a model as an example."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_no_family_is_named_outside_its_own_files():
    stems = {re.match(r"gpt_oss|[a-z]+", name)[0].replace("_", ".?") for name in all_families()}
    named = re.compile(rf"\w*(?<![a-z])(?i:{'|'.join(stems)})(?![a-z])\w*")
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    others = {name: path for name, path in files.items() if not name.startswith(OWN + USERS_WORDS)}
    suspects = {name: path for name, path in others.items() if re.search("|".join(stems), path.read_text(), re.I)}
    assert {(name, word) for name, path in suspects.items() for word in named.findall(code_of(path))} == set(EXCEPTIONS)
