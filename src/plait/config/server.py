"""The options of the HTTP server, beside its engine's."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from plait.config.flags import as_flag, option_of, translated
from plait.config.logs import level_named
from plait.protocol.errors import ConfigError, checked, shown

SECRETS = ("api_key", "admin_api_key")
_KEY_VARIABLES = ("PLAIT_API_KEY", "VLLM_API_KEY")
_ADMIN_VARIABLE = "PLAIT_ADMIN_API_KEY"
_LISTS = {"served_model_name": "served_model_names", "api_key": "api_keys", "allowed_origins": "allowed_origins"}
_Word = Annotated[str, Meta(min_length=1)]


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 30000
    dp_size: Annotated[int, Meta(ge=1, le=1024)] = 1  # replicas
    served_model_names: tuple[_Word, ...] = ()  # replies carry the first; none: the model's path
    api_keys: tuple[str, ...] = ()
    admin_api_key: str | None = None  # which alone may then flush the cache and abort requests
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    allowed_origins: tuple[str, ...] = ("*",)
    metrics_names: Literal["sglang", "vllm"] = "sglang"
    log_level: str = "info"
    log_requests: bool = False  # with their bodies
    watchdog_timeout: Annotated[float, Meta(ge=1)] = 300
    drain_timeout: Annotated[float, Meta(ge=0, le=1e6)] = 30  # for running requests, once the server is told to stop
    keep_alive_interval: Annotated[float, Meta(ge=0, le=1e6)] = 10  # between comments in a silent stream; 0: none

    @classmethod
    def parse(cls, flags: Mapping[str, Any]) -> Self:
        """Checks the server's own flags. None means the default."""
        types = {field.name: field.type for field in msgspec.structs.fields(cls)}
        values: dict[str, Any] = {}
        for name, value in flags.items():
            option, flag = option_of(name), as_flag(name)
            if option in _LISTS:
                option, value = _LISTS[option], _listed(option, value)
            if name in SECRETS:  # even if None: a key that went missing must not leave the server open
                values[option] = _keys(flag, value) if name == "api_key" else _keys(flag, [value])[0]
            elif value is not None:
                value = level_named(value) if option == "log_level" else translated(name, value, flag)[1]
                values[option] = checked(flag, value, types[option], ConfigError)
        if "api_keys" not in values and (variable := next(filter(os.environ.__contains__, _KEY_VARIABLES), None)):
            values["api_keys"] = _keys(variable, [os.environ[variable]])
        if "admin_api_key" not in values and _ADMIN_VARIABLE in os.environ:
            [values["admin_api_key"]] = _keys(_ADMIN_VARIABLE, [os.environ[_ADMIN_VARIABLE]])
        if "ssl_keyfile" in values and "ssl_certfile" not in values:
            raise ConfigError("--ssl-keyfile belongs to a certificate; give --ssl-certfile too.")
        for name in ("ssl_certfile", "ssl_keyfile"):
            if name in values and not os.path.isfile(values[name]):
                raise ConfigError(f"{as_flag(name)} is {shown(values[name])}, which is not a file; give a PEM file.")
        return cls(**values)

    def redacted(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        keys = {"api_key": fields.pop("api_keys"), "admin_api_key": self.admin_api_key}
        return fields | {name: "<redacted>" if key else None for name, key in keys.items()}


SERVER_OPTIONS = {*ServerConfig.__struct_fields__, *_LISTS}


def _listed(option: str, value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    match option, items:
        case "allowed_origins", [str(text)] if text.lstrip().startswith("["):
            try:
                return msgspec.json.decode(text)
            except (ValueError, RecursionError, msgspec.DecodeError):
                raise ConfigError("""--allowed-origins is not valid JSON; write '["https://a.example"]'.""") from None
    return items


def _keys(origin: str, keys: Any) -> tuple[str, ...]:
    """No message may show one."""
    if not keys or (isinstance(keys, list) and any(key in (None, "") for key in keys)):
        raise ConfigError(f"{origin} is empty; give a key, or leave it out to serve without one.")
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ConfigError(f"{origin} is not text; put it in quotes.")
    if not all(re.fullmatch(r"[!-~]([ -~]*[!-~])?", key) for key in keys):
        raise ConfigError(f"{origin} would not survive an HTTP header; use printable ASCII, with no space at its ends.")
    return tuple(keys)
