"""The YAML file that `--config` names."""

import os
import re
from typing import Any

import yaml

from plait.protocol.errors import ConfigError

_QUOTED = re.compile(r""" (['"])[^'"<]{3,}\1""")  # a piece of the file, which may be a key
_MOST_BYTES = 256 << 10


class _Loader(yaml.SafeLoader):
    """Gives what JSON could hold. By YAML 1.1's own rules, 010 would be 8, 1:30 would be 90, and a date no text."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, node = self.peek_event(), super().compose_node(parent, index)  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent) and isinstance(node, yaml.CollectionNode):  # a few can stand for billions
            raise yaml.MarkedYAMLError(problem="an alias may repeat only one value", problem_mark=node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            odd_number = node.tag.endswith(":int") and not re.fullmatch(r"0|[-+]?[1-9][\d_]{0,99}", node.value)
            if odd_number or (node.tag.endswith(":float") and ":" in node.value) or node.tag.endswith(":timestamp"):
                node.tag = self.DEFAULT_SCALAR_TAG
        return node


def read_yaml(path: str) -> dict[Any, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}); give --config a YAML file.") from None
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"{path} is over the limit of {_MOST_BYTES >> 10} KiB; give --config a YAML file of flags.")
    try:
        found = yaml.load(data, _Loader)  # given bytes, it reads byte order marks
    except yaml.reader.ReaderError:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = _QUOTED.sub("", error.problem or "")
        raise ConfigError(f"{path} is not valid YAML{place} ({problem}); repair it, or quote the value.") from None
    except (ValueError, LookupError, AttributeError, RecursionError):  # which the parser lets through
        raise ConfigError(f"{path} has a value that YAML cannot read; take out its tag, or nest it less.") from None
    if not isinstance(found, dict | None):
        raise ConfigError(f"{path} does not map flags to values; write lines such as `port: 8000`.")
    return found or {}
