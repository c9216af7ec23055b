"""The flags of a launch, from a command line, a file or Ray Serve's args, as an engine's and a server's options."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

from msgspec.structs import fields

from plait.config.engine import EngineConfig
from plait.config.flags import as_flag, option_of, treatment_of
from plait.config.logs import start_logging
from plait.config.server import SERVER_OPTIONS, ServerConfig

_TYPES = {field.name: field.type for config in (EngineConfig, ServerConfig) for field in fields(config)}


def launch_configs(flags: Mapping[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    engine = {name: from_text(name, value) for name, value in flags.items()}
    settings = ServerConfig.parse({name: engine.pop(name) for name in flags if option_of(name) in SERVER_OPTIONS})
    start_logging(settings.log_level)  # before the notice of ignored flags
    return EngineConfig.parse(engine, as_flag), settings


def from_text(name: str, value: Any) -> Any:
    """Text that is not of the flag's type stays as it is, for the config to read or refuse."""
    kind = _TYPES.get(option_of(name), bool if treatment_of(name) else str)
    while get_args(kind):  # to the type itself, under its bounds and its None
        kind = get_args(kind)[0]
    if isinstance(value, str) and kind is bool:
        digits = {"1": True, "0": False} if option_of(name) in _TYPES else {}  # other engines' flags may take numbers
        return {"true": True, "false": False, **digits}.get(value.lower(), value)
    with suppress(ValueError):
        if isinstance(value, str) and kind in (int, float):
            return kind(value)
    return value
