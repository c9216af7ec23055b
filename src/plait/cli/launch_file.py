"""The YAML file that `--config` names."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from plait.protocol.errors import ConfigError

_QUOTED = re.compile(r""" (['"])[^'"<]{3,}\1""")  # a piece of the file, which may be a key


def read_yaml(path: str) -> dict[Any, Any]:
    try:
        found = yaml.safe_load(Path(os.path.expanduser(path)).read_bytes())  # given bytes, it reads byte order marks
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}); give --config a YAML file.") from None
    except yaml.reader.ReaderError:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = _QUOTED.sub("", error.problem or "")
        raise ConfigError(f"{path} is not valid YAML{place} ({problem}); repair it, or quote the value.") from None
    except (ValueError, LookupError, AttributeError, RecursionError):  # which the parser lets through
        raise ConfigError(f"{path} has a value that YAML cannot read, such as a wrong date; quote it.") from None
    if not isinstance(found, dict | None):
        raise ConfigError(f"{path} does not map flags to values; write lines such as `port: 8000`.")
    return found or {}
