"""Finding a model. The hub's client is replaced, so that nothing here needs a network."""

import huggingface_hub
import pytest

from plait import ConfigError
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.source import find_model, find_tokenizer


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./absent", "There is no folder './absent'"),
        ("", "There is no folder ''"),
        ("~nobody-at-all/model", "There is no folder"),
        ("/" + "x" * 5000, "There is no folder"),
        ("s3://bucket/model", "cannot read s3:// addresses"),
        ("model.Q4_K_M.gguf", "GGUF format.*safetensors"),
        ("./quantized", "GGUF format.*safetensors"),
        ("./empty", "has no config.json"),
        ("config.json", "is a file; give the folder"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_not_a_model_is_refused(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    for folder in ("empty", "quantized"):
        (tmp_path / folder).mkdir()
    for file in ("config.json", "quantized/model.gguf"):
        (tmp_path / file).touch()
    with pytest.raises(ConfigError, match=message):
        find_model(name)


def test_every_download_goes_to_the_folder_that_was_named(tiny, tmp_path, monkeypatch):
    calls = []

    def download(name, cache_dir, **options):
        calls.append((name, cache_dir))
        return tiny().folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    options = {"model_path": "a/model", "speculative_draft_model_path": "a/drafter", "tokenizer_path": "a/tokenizer"}
    config = EngineConfig.parse({**options, "download_dir": tmp_path})
    target, drafter = (part.source for part in draw_up(config).parts)
    for source in (target, drafter, find_tokenizer(config, target)):
        source.fetch(["*.json"])
    assert sorted(calls) == sorted(2 * [(name, str(tmp_path)) for name in options.values()])


def test_a_tokenizer_may_have_a_folder_of_its_own(tiny, tmp_path):
    model = find_model(str(tiny().folder))

    def found(path):
        return find_tokenizer(EngineConfig.parse({"model_path": model.name, "tokenizer_path": path}), model)

    assert found(None) is found(model.name) is model
    assert found(tmp_path).folder == tmp_path
    with pytest.raises(ConfigError, match="tokenizer_path cannot be used: There is no folder"):
        found(tmp_path / "absent")
    with pytest.raises(ConfigError, match="give the folder that holds it"):
        found(model.folder / "tokenizer.json")
