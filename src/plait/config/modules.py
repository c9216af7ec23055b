"""The lists of modules in a quantization's config. No file's regular expression is ever run."""

import re
from collections.abc import Sequence

_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "backbone.")  # of a language model's modules


class Modules:
    def __init__(self, names: Sequence[str]) -> None:
        self._patterns = [glob.strip("*").split("*") for name in names for glob in _globs(name)]
        self._known: dict[str, bool] = {}

    def __contains__(self, tensor: str) -> bool:
        name = re.sub(r"\.experts\.\d+\.", ".experts.0.", tensor)  # a layer's experts are alike
        if name not in self._known:
            spellings = {name.replace(_PREFIXES[0], prefix, 1) for prefix in _PREFIXES}
            found = (parts[0] in own and _in_order(parts, own) for parts in self._patterns for own in spellings)
            self._known[name] = any(found)
        return self._known[name]


def _globs(name: str) -> list[str]:
    """Names are spelt as parts, as globs or as simple regular expressions."""
    if not name.startswith("re:"):
        return [f"{name}."] if name[-1:].isalnum() else [name] * bool(name)
    plain = re.sub(r"\.[*+]|\\d\+", "*", name[3:]).replace("\\", "").strip("^").replace("$", ".")
    choices = re.fullmatch(r"([^()]*)\(([^()]*)\)([^()]*)", plain)
    return [choices[1] + choice + choices[3] for choice in choices[2].split("|")] if choices else [plain]


def _in_order(parts: list[str], text: str) -> bool:
    for part in parts:
        if (start := text.find(part)) < 0:
            return False
        text = text[start + len(part) :]
    return True
