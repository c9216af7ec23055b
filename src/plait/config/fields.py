"""Typed reading of a model's JSON files, with errors that name the file and the key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from plait.protocol.errors import ConfigError, shown

_REQUIRED: Any = object()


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
                raise ConfigError(f"{self.origin} has no {keys[0]!r}; add it, or restore the published file.")
            return default
        try:
            return msgspec.convert(self.values[key], kind, strict=False)  # numbers may be written as strings
        except msgspec.ValidationError as error:
            raise ConfigError(f"{key!r} in {self.origin} cannot be {shown(self.values[key])}: {error}.") from None

    def size(self, *keys: str, default: int = _REQUIRED) -> int:
        return int(self.read(Annotated[int, msgspec.Meta(gt=0)], *keys, default=default))

    def positive(self, *keys: str, default: float = _REQUIRED) -> float:
        return float(self.read(Annotated[float, msgspec.Meta(gt=0)], *keys, default=default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.read(bool, key, default=default))

    def section(self, *keys: str) -> "Fields":
        return Fields(self.read(dict[str, Any], *keys, default={}), self.origin)


def read_fields(path: Path) -> Fields:
    """The object in a JSON file; an empty one if there is no such file."""
    if not path.exists():
        return Fields({}, str(path))
    try:
        values = json.loads(path.read_bytes())  # from bytes, json takes a BOM and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not readable as JSON ({error}); repair it or download it again.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a JSON object; repair it or download it again.")
    return Fields(values, str(path))
