"""The format in which a checkpoint stores its weights. It is never a kernel's name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta

from plait.config.fields import Fields, Whole
from plait.config.formats import AT_LOAD, HEAD_AT_LOAD, Code, Format, has_kernels
from plait.protocol.errors import ConfigError, shown, unknown_name

SERVED = (
    *("fp8", "fbgemm_fp8", "w8a8_fp8", "w8a8_int8", "compressed-tensors", "awq", "gptq", "mxfp4", "mxfp8"),
    *("modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
)

_FORMATS: dict[str, tuple[int, int | None]] = {  # bits, and the weights that share a scale, unless the config says
    **dict.fromkeys(("fp8", "modelopt_fp8", "w8a8_fp8", "w8a8_int8", "fbgemm_fp8"), (8, None)),
    **dict.fromkeys(("awq", "gptq", "w4afp8"), (4, 128)),
    **{name: (AT_LOAD[name].bits, AT_LOAD[name].group) for name in ("int8", "int4")},
    "mxfp4": (4, 32),
    **dict.fromkeys(("nvfp4", "modelopt_fp4", "modelopt_mixed"), (4, 16)),
    "mxfp8": (8, 32),
}
_CODES: dict[tuple[bool, int | None], Code] = {
    (False, 8): "int8",
    (False, 4): "int4",
    (True, 8): "fp8",
    (True, 4): "fp4",
}
# What these keys must say, if they are there. Other words mean other layouts under the same names.
_USUAL: dict[str, dict[str, tuple[str, ...]]] = {
    "awq": {"version": ("gemm",), "format": ("gemm",)},
    "gptq": {"checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2"), "pack_dtype": ("int32",)},
    "fp8": {"fmt": ("e4m3",)},
}
_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "backbone.")  # of a language model's modules
_MOST_SCHEMES = 64
_Size = Annotated[int, Meta(ge=1, le=1 << 28)]
_SAME_FORMAT = (  # what is asked for, and what the checkpoint says
    ("modelopt|nvfp4", "modelopt_fp4"),
    ("modelopt(_.+)?", "modelopt"),
    ("modelopt", "modelopt_.+"),
    ("w8a8_(int8|fp8)", "compressed-tensors"),
    ("fp8", "modelopt_fp8|fbgemm_fp8"),
)


class Modules:
    """A list of modules in a quantization's config. No file's regular expression is ever run."""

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
    floating: bool = False  # whether its codes are small floating-point numbers, and not integers
    zeros: bool = False
    ordered: bool = False  # whether each input names its group
    settings: Fields = field(default=Fields({}, "the options"), compare=False, repr=False)
    targeted: tuple[tuple[Modules, "Quantization"], ...] = field(default=(), compare=False)  # other schemes, for some

    # The config only foretells formats, for plans and random weights. A checkpoint's tensors have the last word.

    def format_of(self, name: str) -> Format | None:
        """Of the block's matrix that has this name."""
        if self.skips(name):
            return None
        if self.experts and ".experts." in name:
            return Format("fp4", 16 if "nv" in self.experts else 32) if "4" in self.experts else Format("fp8")
        own = self.scheme_of(name)
        code = _CODES.get((own.floating, own.bits))
        return code and Format(code, own.cell[1], own.zeros)

    @property
    def cell(self) -> tuple[int, int]:
        """The outputs and inputs that share a scale; 0 for all."""
        return (self.block[0], self.block[1]) if self.block else (1, self.group_size or 0)

    @property
    def head_format(self) -> Format | None:
        return HEAD_AT_LOAD.get(self.method) if self.at_load else None

    def weight_bytes(self, name: str) -> float | None:
        """Of one of its weights, also at a width that plait cannot serve."""
        if form := self.format_of(name):
            return form.weight_bytes
        return self.bits / 8 if self.bits and not self.skips(name) else None

    def skips(self, name: str) -> bool:
        return name in self._skipped

    @cached_property
    def _skipped(self) -> Modules:
        return Modules(self.skipped)

    def scheme_of(self, name: str) -> "Quantization":
        return next((own for modules, own in self.targeted if name in modules), self)

    def check(self) -> None:
        """Refuses what the config alone shows that plait cannot serve."""
        if self.at_load:
            if self.method not in AT_LOAD:
                raise ConfigError(
                    f"Quantizing to {shown(self.method)} at load is not supported; use fp8, int8 or int4."
                )
        elif unserved := self._unserved():
            raise ConfigError(
                f"This checkpoint is quantized with {shown(self.method)}{unserved}; "
                "use another release, or the 16-bit one with quantization fp8, int8 or int4."
            )

    def _unserved(self) -> str | None:
        if self.method not in SERVED:
            return f", which is not supported (plait reads {', '.join(SERVED)})"
        if self.bits not in (4, 8, None):
            return f" to {self.bits} bits, and plait reads 4 or 8"
        if not has_kernels(group := self.cell[1]):
            return f" in groups of {group}, and plait reads groups of 16, of a multiple of 32, or whole rows"
        for key, words in _USUAL.get(self.method, {}).items():
            if (word := self.settings.read(str, key, default=words[0]).lower().rpartition(".")[2]) not in words:
                return f" with {key} {shown(word)}, and plait reads {' or '.join(words)}"
        if self.settings.flag("is_marlin_format"):
            return " in Marlin's own layout, which plait does not read"
        if self.settings.section("sparsity_config").read(str, "format", default="dense") != "dense":
            return " and stored as sparse, which plait does not read"
        if self.settings.section("transform_config").section("config_groups").values:
            return " after the rotations of a 'transform_config', which plait does not apply"
        return None


def read_quantization(text: Fields, side_file: Fields, wanted: str | None) -> Quantization | None:
    own, side = text.section("quantization_config", "compression_config"), side_file.section("quantization")
    if not own.values and not side.has("quant_algo"):
        return _at_load(wanted) if wanted else None
    # ModelOpt writes the details here, beside the config, or both.
    settings = Fields({**side.values, **own.section("quantization").values, **_set(own)}, own.origin)
    stored = _schemes(settings if own.values else side)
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
    return Quantization(name, *_FORMATS[name], at_load=True, floating="fp" in name)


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
    if algorithm.startswith("FP8"):  # also by channel and by block
        return "modelopt_fp8"
    return "mxfp8" if algorithm == "MXFP8" else "modelopt" if method or algorithm else "unknown"


def _schemes(settings: Fields) -> Quantization:
    """compressed-tensors may have several. That for all Linear modules is the main one, or else the narrowest."""
    method, groups = _method(settings), settings.section("config_groups")
    if method != "compressed-tensors" or not groups.values:
        return _details(method, settings, settings)
    found = [
        (group.read(tuple[str, ...], "targets", default=()), _details(method, settings, group.section("weights")))
        for group in map(groups.section, list(groups.values)[:_MOST_SCHEMES])
    ]
    _, main = min(found, key=lambda pair: ("Linear" not in pair[0], pair[1].bits or 16))
    return replace(main, targeted=tuple((Modules(targets), own) for targets, own in found if own is not main))


def _details(method: str, settings: Fields, weights: Fields) -> Quantization:
    bits, group = _FORMATS.get(method, (4 if settings.flag("load_in_4bit") else None, None))
    bits = weights.size("bits", "w_bit", "num_bits", default=8 if settings.flag("load_in_8bit") else bits or 0, most=32)
    group = weights.read(Whole, "group_size", "q_group_size", default=group or 0)  # -1 is a whole row
    block = weights.read(tuple[_Size, _Size], "weight_block_size", "block_structure", default=None)
    skipped = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
    experts = settings.read(str, "routed_experts_quant_method", "moe_quant_algo", default="").lower()
    stored = Quantization(
        method, bits or None, group if group > 0 else None, block,
        settings.read(tuple[str, ...], *skipped, default=()), _cache_hint(settings), experts or None,
        floating="fp" in method or method == "modelopt_mixed" or weights.values.get("type") == "float",
        zeros=method in ("awq", "gptq") or weights.values.get("symmetric") is False, settings=settings,
        ordered=weights.values.get("desc_act") is True or weights.values.get("actorder") in ("group", "dynamic"),
    )  # fmt: skip
    return replace(stored, block=(1, max(group, 0))) if method == "mxfp8" else stored


def _cache_hint(settings: Fields) -> str | None:
    hint = settings.read(str | dict[str, Any], "kv_cache_quant_algo", "kv_cache_scheme", default="")
    if isinstance(hint, str):
        return hint.lower() or None
    scheme = Fields(hint, settings.origin)
    return f"{'int' if scheme.values.get('type') == 'int' else 'fp'}{scheme.size('num_bits', default=8)}"
