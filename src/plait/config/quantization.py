"""The format in which a checkpoint stores its weights. It is never a kernel's name."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from plait.config.fields import Fields
from plait.protocol.errors import ConfigError, shown, unknown_name

AT_LOAD = ("int8", "int4")  # what plait rounds to itself
LOAD_GROUP = 32
HEAD_BITS = 8  # of the output layer with either, since every logit bears its error

_FORMATS: dict[str, tuple[int, int | None]] = {  # bits, and the weights that share a scale, unless the config says
    **dict.fromkeys(("fp8", "modelopt_fp8", "w8a8_fp8", "w8a8_int8", "fbgemm_fp8"), (8, None)),
    **dict.fromkeys(("awq", "gptq", "w4afp8"), (4, 128)),
    "int8": (8, LOAD_GROUP),
    "int4": (4, LOAD_GROUP),
    "mxfp4": (4, 32),
    **dict.fromkeys(("nvfp4", "modelopt_fp4", "modelopt_mixed"), (4, 16)),
    "mxfp8": (8, 32),
}
_BYTE_SCALES = ("mxfp4", "mxfp8", "nvfp4", "modelopt_fp4", "modelopt_mixed")
_SAME_FORMAT = (  # what is asked for, and what the checkpoint says
    ("modelopt|nvfp4", "modelopt_fp4"),
    ("modelopt(_.+)?", "modelopt"),
    ("modelopt", "modelopt_.+"),
    ("w8a8_(int8|fp8)", "compressed-tensors"),
)


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int | None = None  # None: the config does not say
    group_size: int | None = None  # inputs that share a scale
    block: tuple[int, ...] | None = None  # or the outputs and inputs that do
    skipped: tuple[str, ...] = ()  # modules that are left alone
    cache: str | None = None  # the format that it suggests for K and V
    experts: str | None = None  # their format, if it is another
    at_load: bool = False

    def weight_bytes(self, experts: bool) -> float | None:
        """Of one weight, with its share of the scales and zero points."""
        if experts and self.experts:
            four = "4" in self.experts
            return (4 if four else 8) / 8 + four / (16 if "nv" in self.experts else 32)
        if self.bits is None:
            return None
        scale = 1 if self.method in _BYTE_SCALES else 2 + (self.method in ("awq", "gptq")) * self.bits / 8
        return self.bits / 8 + (scale / self.group_size if self.group_size else 0)

    def skips(self, module: str) -> bool:
        return any(parts[0] in module and _in_order(parts, module) for parts in self._skipped_parts)

    @cached_property
    def _skipped_parts(self) -> list[list[str]]:
        return [glob.strip("*").split("*") for name in self.skipped for glob in _globs(name)]


def rounded_bytes(bits: int) -> float:
    """Of a weight that was rounded at load, with its share of the scale."""
    return bits / 8 + 2 / LOAD_GROUP


def _globs(name: str) -> list[str]:
    """Names are spelt as parts, as globs or as simple regular expressions. No file's expression is ever run."""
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


def read_quantization(text: Fields, side_file: Fields, wanted: str | None) -> Quantization | None:
    own, side = text.section("quantization_config", "compression_config"), side_file.section("quantization")
    if not own.values and not side.has("quant_algo"):
        return _at_load(wanted) if wanted else None
    # ModelOpt writes the details here, beside the config, or both.
    settings = Fields({**side.values, **own.section("quantization").values, **_set(own)}, own.origin)
    stored = _details(settings if own.values else side)
    if wanted is None:
        return stored
    name = _spelling(wanted)
    if name != stored.method and not any(
        re.fullmatch(asked, name) and re.fullmatch(held, stored.method) for asked, held in _SAME_FORMAT
    ):
        raise ConfigError(
            f"quantization is {shown(wanted)}, but this checkpoint is quantized with {shown(stored.method)}; "
            "leave the option out."
        )
    return stored


def _set(fields: Fields) -> dict[str, Any]:
    return {key: value for key, value in fields.values.items() if value is not None}


def _spelling(name: str) -> str:
    return name.lower().removesuffix("_marlin").replace("compressed_tensors", "compressed-tensors")


def _at_load(wanted: str) -> Quantization:
    if (name := _spelling(wanted)) not in _FORMATS:
        raise ConfigError(unknown_name("quantization", wanted, _FORMATS))
    return Quantization(name, *_FORMATS[name], at_load=True)


def _method(settings: Fields) -> str:
    method = _spelling(settings.read(str, "quant_method", default=""))
    if method not in ("", "modelopt"):
        return method
    algorithm = settings.read(str, "quant_algo", default="").upper()
    if algorithm == "MIXED_PRECISION":
        layers = settings.section("quantized_layers")
        algorithms = {layers.section(name).read(str, "quant_algo", default="").upper() for name in layers.values}
        return "modelopt_mixed" if algorithms & {"NVFP4", "W4A16_NVFP4"} else "w4afp8"
    if "FP4" in algorithm:
        return "modelopt_fp4"
    return {"FP8": "modelopt_fp8", "MXFP8": "mxfp8"}.get(algorithm, "modelopt" if method or algorithm else "unknown")


def _details(settings: Fields) -> Quantization:
    method, groups = _method(settings), settings.section("config_groups")
    bits, group = _FORMATS.get(method, (4 if settings.flag("load_in_4bit") else None, None))
    if method == "compressed-tensors" and groups.values:
        weights = groups.section(next(iter(groups.values))).section("weights")
    else:
        weights = settings
    bits = weights.size("bits", "w_bit", "num_bits", default=8 if settings.flag("load_in_8bit") else bits or 0, most=32)
    group = weights.read(int, "group_size", "q_group_size", default=group or 0)  # -1 is a whole row
    block = weights.read(tuple[int, ...], "weight_block_size", "block_structure", default=None)
    skipped = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
    experts = settings.read(str, "routed_experts_quant_method", "moe_quant_algo", default="").lower()
    stored = Quantization(
        method, bits or None, group if group > 0 else None, block,
        settings.read(tuple[str, ...], *skipped, default=()), _cache_hint(settings), experts or None,
    )  # fmt: skip
    return replace(stored, block=(1, group)) if method == "mxfp8" else stored


def _cache_hint(settings: Fields) -> str | None:
    hint = settings.read(str | dict[str, Any], "kv_cache_quant_algo", "kv_cache_scheme", default="")
    if isinstance(hint, str):
        return hint.lower() or None
    scheme = Fields(hint, settings.origin)
    return f"{'int' if scheme.values.get('type') == 'int' else 'fp'}{scheme.size('num_bits', default=8)}"
