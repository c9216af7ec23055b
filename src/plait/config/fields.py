"""Typed reading of a model's JSON files, with errors that name the file and the key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from plait.protocol.errors import ConfigError, checked, shown

_REQUIRED: Any = object()
_LARGEST_SIZE = 1 << 28  # so that a tensor's size in bytes cannot overflow
# Bounded, so that nothing that is reckoned from them overflows.
Positive = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]
Whole = Annotated[int, msgspec.Meta(ge=-_LARGEST_SIZE, le=_LARGEST_SIZE)]


@dataclass(frozen=True)
class Fields:
    """A JSON object. Of several keys, the first that is present and not null wins."""

    values: Mapping[str, Any]
    origin: str

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def key(self, *keys: str) -> str | None:
        return next(filter(self.has, keys), None)

    def read(self, kind: Any, *keys: str, default: Any = _REQUIRED, least: int = 0, most: int | None = None) -> Any:
        """`least` and `most` bound the length of a list or a string."""
        if (key := self.key(*keys)) is None:
            if default is _REQUIRED:
                names = " or ".join(map(repr, keys))
                raise ConfigError(f"{self.origin} has no {names}; add it, or restore the published file.")
            return default
        if least or most:
            kind = Annotated[kind, msgspec.Meta(min_length=least, max_length=most)]
        # Not strict: numbers may be written as strings.
        return checked(f"{key!r} in {self.origin}", self.values[key], kind, ConfigError, strict=False)

    def each(self, kind: Any, key: str, layers: int) -> Any:
        """A list or a string with an entry for each layer. Further ones are for prediction layers."""
        if len(entries := self.read(kind, key)) < layers:
            raise ConfigError(
                f"{key!r} in {self.origin} has {len(entries)} entries; it must have one for each of {layers} layers."
            )
        return entries[:layers]

    def limit(self, *keys: str) -> int:
        """A number of tokens, or 0. Infinity, or a number that is huge or not positive, sets none."""
        for key in filter(self.has, keys):
            if not ((value := self.read(float, key)) <= 0 or value > _LARGEST_SIZE):
                return self.size(key)
        return 0

    def size(self, *keys: str, default: int = _REQUIRED, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        return int(self.read(Annotated[int, msgspec.Meta(ge=least, le=most)], *keys, default=default))

    def count(self, *keys: str, most: int = _LARGEST_SIZE) -> int:
        """Of something that a model may lack."""
        return self.size(*keys, default=0, least=0, most=most)

    def within(self, key: str, least: float, most: float, default: float = _REQUIRED) -> float:
        return float(self.read(Annotated[float, msgspec.Meta(ge=least, le=most)], key, default=default))

    def positive(self, *keys: str, default: float = _REQUIRED) -> float:
        return float(self.read(Positive, *keys, default=default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.read(bool, key, default=default))

    def says(self, key: str) -> bool:
        """Whether a key of any type is there and is not false, zero or empty."""
        return bool(value := self.values.get(key)) and str(value).lower() not in ("false", "0")

    def ids(self, key: str) -> list[int]:
        """One token id, a list of them, or none."""
        ids = self.read(Whole | list[Whole], key, default=[])
        return [ids] if isinstance(ids, int) else list(ids)

    def section(self, *keys: str) -> "Fields":
        name = self.key(*keys) or keys[0]
        return Fields(self.read(dict[str, Any], *keys, default={}), f"{name!r} in {self.origin}")

    def sections(self, key: str, layers: int) -> list["Fields"]:
        return [Fields(own, f"{key!r} in {self.origin}") for own in self.each(list[dict[str, Any]], key, layers)]


def read_json(path: Path, absent: Any) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, json takes a BOM and UTF-16
    except FileNotFoundError:
        return absent
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not readable as JSON ({error}); repair it or download it again.") from None


def read_fields(path: Path) -> Fields:
    """The object in a JSON file; an empty one if there is no such file."""
    if not isinstance(values := read_json(path, {}), dict):
        raise ConfigError(f"{path} must hold a JSON object; repair it or download it again.")
    return Fields(values, str(path))


def inner_path(name: str, origin: Path) -> str:
    """Of a file or folder that the file `origin` names."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not name.isprintable() or len(name) > 255:
        raise ConfigError(f"{origin} names {shown(name)}, which is no path or is outside its folder; repair it.")
    return name
