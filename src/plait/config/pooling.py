"""How a text's hidden states become one vector, as the files of sentence-transformers say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from plait.config.activation import Activation
from plait.config.fields import Fields, inner_path, read_fields, read_json
from plait.protocol.errors import ConfigError, checked, shown

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]

_OLD_KEYS = {  # in the order in which their results are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation | None] = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "exact_gelu"}


@dataclass(frozen=True)
class Module:
    kind: str  # its class's name
    folder: str


@dataclass(frozen=True)
class Dense:
    name: str  # of its tensors
    outputs: int
    activation: Activation | None = None
    bias: bool = True


@dataclass(frozen=True)
class Pooling:
    modes: tuple[Mode, ...]  # their results stand side by side
    dense: tuple[Dense, ...] = ()  # modules that follow, each in the folder that its name begins with
    normalize: bool = False
    text_tokens: int | None = None  # it was trained to read no more of a text
    lower_case: bool = False


def read_modules(folder: Path) -> list[Module]:
    path = folder / "modules.json"
    entries = checked(str(path), read_json(path, []), list[dict[str, Any]], ConfigError)
    listed = [Fields(entry, str(path)) for entry in entries]
    return [Module(own.read(str, "type").rpartition(".")[2], own.read(str, "path", default="")) for own in listed]


def pools(modules: list[Module]) -> bool:
    return any(module.kind.endswith("Pooling") for module in modules)


def read_pooling(folder: Path, usual: Mode) -> Pooling:
    """Without a pooling module, the `usual` one, normalized."""
    if not pools(modules := read_modules(folder)):
        return Pooling((usual,), normalize=True)
    kinds, normalize = [module.kind for module in modules], modules[-1].kind == "Normalize"
    dense = modules[2 : len(modules) - normalize]
    if kinds[:2] != ["Transformer", "Pooling"] or any(module.kind != "Dense" for module in dense):
        raise ConfigError(
            f"{folder / 'modules.json'} lists {shown(kinds)}; plait runs a Transformer and a Pooling, "
            "then any Dense modules and one Normalize."
        )
    settings = read_fields(folder / "sentence_bert_config.json")
    limit = settings.limit("max_seq_length") or read_fields(folder / "tokenizer_config.json").limit("model_max_length")
    return Pooling(
        _modes(_settings(folder, modules[1])),
        tuple(_dense(module, _settings(folder, module)) for module in dense),
        normalize,
        limit or None,
        settings.flag("do_lower_case"),
    )


def _settings(folder: Path, module: Module) -> Fields:
    settings = read_fields(folder / inner_path(module.folder, folder / "modules.json") / "config.json")
    if not settings.values:
        raise ConfigError(f"{settings.origin}, which modules.json names, is missing; download the model again.")
    return settings


def _modes(settings: Fields) -> tuple[Mode, ...]:
    old = [mode for key, mode in _OLD_KEYS.items() if settings.flag(key)]
    given = settings.read(str | list[str], "pooling_mode", default=old) or "mean"
    names = [given] if isinstance(given, str) else given
    return tuple(checked(f"The pooling mode in {settings.origin}", name, Mode, ConfigError) for name in names)


def _dense(module: Module, settings: Fields) -> Dense:
    name = settings.read(str, "activation_function", default="Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or settings.flag("use_residual"):
        raise ConfigError(
            f"{settings.origin} has a residual or an 'activation_function' that plait lacks; "
            f"it knows {', '.join(_ACTIVATIONS)}."
        )
    return Dense(
        f"{module.folder}.linear", settings.size("out_features"), _ACTIVATIONS[name], settings.flag("bias", True)
    )


def label_count(text: Fields) -> int:
    return len(text.section("id2label").values) or text.size("num_labels", default=2)


def scores_by_sigmoid(folder: Path, text: Fields) -> bool:
    """Whether a cross-encoder's score is the sigmoid of its logit, as it is unless its files say otherwise."""
    name = text.read(str, "sbert_ce_default_activation_function", default="Sigmoid")
    for fields in (text.section("sentence_transformers"), read_fields(folder / "config_sentence_transformers.json")):
        name = fields.read(str, "activation_fn", default=name)
    if not name.endswith(("Sigmoid", "Identity")):
        raise ConfigError(f"'activation_fn' in {folder} is {shown(name)}; plait knows Sigmoid and Identity.")
    return bool(name.endswith("Sigmoid"))
