"""Where a model's files are: in a folder, or on the Hugging Face hub."""

import errno
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.config.engine import EngineConfig
from plait.protocol.errors import ConfigError, cause_of, shown

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PARAMS = "params.json"
_CONFIGS = (
    *("config.json", "generation_config.json", "hf_quant_config.json"),
    *("modules.json", "[0-9]_*/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "tokenizer_config.json",
)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_GGUF = "{} is in the GGUF format, which plait does not read; give the model's safetensors release instead."


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user gave it
    folder: Path
    on_hub: bool
    download_dir: str | None = None  # in place of the hub's usual cache

    def fetch(self, patterns: Sequence[str]) -> None:
        """Makes sure that the folder holds the model's files that match."""
        if self.on_hub:  # the folder is named after the commit that the config came from
            _download(self.name, patterns, self.folder.name, self.download_dir)

    def lacks(self, what: str, way_out: str) -> ConfigError:
        """Without the hub, its client may give a folder that holds only some of the model."""
        cached = " If the hub is out of reach or HF_HUB_OFFLINE is set, only cached files count." * self.on_hub
        return ConfigError(f"{self.name} has no {what}; {way_out}.{cached}")


def find_model(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelSource:
    if name.lower().endswith(".gguf"):
        raise ConfigError(_GGUF.format(name))
    if os.path.isfile(os.path.expanduser(name)):
        raise ConfigError(f"{name} is a file; give the folder that holds config.json and the safetensors weights.")
    source = _find_folder(name, revision, download_dir)
    if not os.path.isfile(source.folder / "config.json"):
        raise _no_config(source)
    return source


def find_tokenizer(config: EngineConfig, model_source: ModelSource) -> ModelSource:
    """The model's own, unless `tokenizer_path` names another, which needs no config.json."""
    if (name := config.tokenizer_path) is None or name == model_source.name:
        return model_source
    if os.path.isfile(os.path.expanduser(name)):
        raise ConfigError(f"tokenizer_path is the file {name}; give the folder that holds it.")
    try:
        return _find_folder(name, None, config.download_dir)
    except ConfigError as error:
        raise ConfigError(f"tokenizer_path cannot be used: {error}") from None


def find_config(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """For describing alone, which also takes a config of another name, or one that lies beside a GGUF file."""
    if os.path.isfile(path := Path(os.path.expanduser(name))):
        if path.suffix.lower() == ".json":
            return path
        source = ModelSource(name, path.parent, on_hub=False)
    else:
        source = _find_folder(name, revision, download_dir)
    if os.path.isfile(source.folder / "config.json"):
        return source.folder / "config.json"
    source.fetch([PARAMS])  # only now, since offline the hub's client refuses a cache that lacks what is asked for
    if os.path.isfile(source.folder / PARAMS):
        return source.folder / PARAMS
    raise _no_config(source)


def _find_folder(name: str, revision: str | None, download_dir: str | None) -> ModelSource:
    path = os.path.expanduser(name)  # os.path, unlike pathlib, raises nothing for a name that cannot be a path
    if "://" in name:
        scheme = name.split("://")[0]
        raise ConfigError(f"plait cannot read {scheme}:// addresses; give a hub id, or copy the model to a folder.")
    if name and os.path.isdir(path):
        if revision is not None:
            raise ConfigError(f"{name} is a folder, which has no revisions; leave that out, or give a hub id.")
        return ModelSource(name, Path(path), on_hub=False)
    if not _HUB_ID.fullmatch(name):
        raise ConfigError(f"There is no folder {name!r}; give a model's folder, or a hub id such as Qwen/Qwen3-0.6B.")
    return ModelSource(name, _download(name, _CONFIGS, revision, download_dir), True, download_dir)


def _no_config(source: ModelSource) -> ConfigError:
    if any(source.folder.glob("*.gguf")) or "gguf" in os.path.basename(source.name).lower():
        return ConfigError(_GGUF.format(source.name))
    return source.lacks("config.json", "give a model in the Hugging Face format")


def _download(repository: str, patterns: Sequence[str], revision: str | None, download_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class OnlyIfSlow(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "delay": 2, "disable": None})

        def refresh(self, *arguments: Any, **options: Any) -> None:
            if not self.disable and self.format_dict["elapsed"] >= self.delay:
                super().refresh(*arguments, **options)

    try:
        folder = snapshot_download(
            repository, revision=revision, cache_dir=download_dir, allow_patterns=list(patterns), tqdm_class=OnlyIfSlow
        )
        return Path(folder)
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        raise ConfigError(_explained(error, repository, revision, download_dir)) from None


def _explained(error: Exception, repository: str, revision: str | None, download_dir: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated; accept its terms on the hub, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repository} is not a folder, and the hub has no such model that you may see; "
            "check the name, and for a private one run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {shown(revision)}; give a branch, a tag or a commit of it."
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return (
            f"{repository} cannot be written to {download_dir or constants.HF_HUB_CACHE} ({error.strerror}); "
            "make room there, or give another download_dir."
        )
    problem = f"{repository} is not a folder and could not be fetched from the hub ({cause_of(error)})"
    if constants.HF_HUB_OFFLINE:
        return f"{problem}; HF_HUB_OFFLINE is set, so run once without it."
    return f"{problem}; check the connection and the free disk space, then try again."
