"""Typed reading of a model's JSON files, with errors that name the file and the key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from plait.protocol.errors import ConfigError, checked

_REQUIRED: Any = object()
_LARGEST_SIZE = 1 << 28  # so that a tensor's size in bytes cannot overflow
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


@dataclass(frozen=True)
class Fields:
    """A JSON object. Of several keys, the first that is present and not null wins."""

    values: Mapping[str, Any]
    origin: str

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def read(self, kind: Any, *keys: str, default: Any = _REQUIRED) -> Any:
        key = next(filter(self.has, keys), None)
        if key is None:
            if default is _REQUIRED:
                names = " or ".join(map(repr, keys))
                raise ConfigError(f"{self.origin} has no {names}; add it, or restore the published file.")
            return default
        # Not strict: numbers may be written as strings.
        return checked(f"{key!r} in {self.origin}", self.values[key], kind, ConfigError, strict=False)

    def size(self, *keys: str, default: int = _REQUIRED, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        return int(self.read(Annotated[int, msgspec.Meta(ge=least, le=most)], *keys, default=default))

    def within(self, key: str, least: float, most: float, default: float = _REQUIRED) -> float:
        return float(self.read(Annotated[float, msgspec.Meta(ge=least, le=most)], key, default=default))

    def positive(self, *keys: str, default: float = _REQUIRED) -> float:
        return float(self.read(_Positive, *keys, default=default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.read(bool, key, default=default))

    def ids(self, key: str) -> list[int]:
        """One token id, a list of them, or none."""
        ids = self.read(int | list[int], key, default=[])
        return [ids] if isinstance(ids, int) else list(ids)

    def section(self, *keys: str) -> "Fields":
        name = next(filter(self.has, keys), keys[0])
        return Fields(self.read(dict[str, Any], *keys, default={}), f"{name!r} in {self.origin}")


def read_fields(path: Path) -> Fields:
    """The object in a JSON file; an empty one if there is no such file."""
    try:
        values = json.loads(path.read_bytes())  # from bytes, json takes a BOM and UTF-16
    except FileNotFoundError:
        values = {}
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not readable as JSON ({error}); repair it or download it again.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a JSON object; repair it or download it again.")
    return Fields(values, str(path))
