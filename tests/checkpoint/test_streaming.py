"""The path by which weights reach a GPU gives what the files' mappings give."""

import json
import os
import shutil
import struct
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import save_file

import plait
from plait.checkpoint import reader, sources
from plait.checkpoint.contents import Contents
from plait.checkpoint.files import _in_files
from plait.checkpoint.layouts import usual_layout
from plait.checkpoint.loader import survey_model
from plait.checkpoint.sources import FileWeights
from plait.layers.weights import Weight
from tests.support.cores import spec_of
from tests.support.kernels import DEVICE

THROUGH = torch.device(DEVICE)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(sources, "_SLICE_ELEMENTS", 3000)
    monkeypatch.setattr(reader, "PIECE_BYTES", 5001)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 9000)
    monkeypatch.setattr(reader, "_AHEAD_BYTES", 30_000)


def opened(folder):
    spec = spec_of(folder)
    return usual_layout(_in_files(sorted(folder.glob("*.safetensors"))), spec.kin.renames), survey_model(spec)[0].fills


def filled(source, weight, share):
    target = torch.zeros([axis.stop - axis.start for axis in share], dtype=torch.bfloat16, device=DEVICE)
    source.fill(target, weight, share)
    return target


@pytest.mark.parametrize("name", ["qwen2", "qwen3-next", "gpt-oss"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_shards_shares_and_views_of_stacked_experts(tiny, name, ranks, monkeypatch):
    stored, fills = opened(tiny(name).folder)
    fills = [(weight, weight.share(SimpleNamespace(index=ranks - 1, count=ranks))) for weight, _ in fills]
    streamed, mapped = FileWeights(Contents(stored), fills, THROUGH), FileWeights(Contents(stored))
    assert torch.equal(filled(streamed, *fills[-1]), filled(mapped, *fills[-1]))  # out of turn
    expected = [filled(mapped, *fill) for fill in fills]
    monkeypatch.delattr("plait.checkpoint.sources._mapped_rows")
    for fill, rows in zip(fills, expected, strict=True):
        assert torch.equal(filled(streamed, *fill), rows), fill
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("plait-read")]


@pytest.mark.parametrize("transposed", [False, True])
def test_the_columns_of_other_ranks_are_left_out(tmp_path, transposed):
    matrix = torch.randn(90, 200).bfloat16()
    save_file({"w": matrix.T.contiguous() if transposed else matrix}, path := tmp_path / "model.safetensors")
    stored = _in_files([path])["w"]
    stored = stored.viewed(torch.t) if transposed else stored
    for share in ((slice(0, 90), slice(50, 100)), (slice(45, 90), slice(0, 200)), (slice(3, 80), slice(150, 200))):
        [part] = reader.streamed([(stored, share)], THROUGH)
        assert torch.equal(part.cpu(), matrix[share]) and part.untyped_storage().nbytes() < part.nbytes + 256


def test_tied_tensors_are_compared_to_their_last_number(tmp_path):
    first = torch.randn(100, 70)
    other = first.clone()
    other[-1, -1] += 1
    save_file({"first": first, "copy": first.clone(), "other": other}, path := tmp_path / "model.safetensors")
    stored = _in_files([path])
    same = partial(FileWeights(Contents(stored), through=THROUGH).same_values, rows=slice(0, 100))
    assert same(stored["first"], stored["copy"]) and not same(stored["first"], stored["other"])
    assert not same(stored["first"], replace(stored["copy"], shape=(99, 70)))


def test_a_file_that_is_cut_short_while_it_is_read(tiny, tmp_path):
    stored, fills = opened(folder := shutil.copytree(tiny().folder, tmp_path / "model"))
    os.truncate(folder / "model.safetensors", 100_000)
    source = FileWeights(Contents(stored), fills, THROUGH)
    with pytest.raises(plait.ConfigError, match=r"model\.safetensors is truncated"):
        for fill in fills:
            filled(source, *fill)


def test_a_file_that_is_larger_than_the_memory(tmp_path):
    """It is a hole but for its last tensor."""
    hole = 1 << (psutil.virtual_memory().total + psutil.swap_memory().total).bit_length()
    tensors = {"hole": ([hole // 4], [0, hole]), "last": ([2], [hole, hole + 8])}
    entries = {name: {"dtype": "F32", "shape": shape, "data_offsets": ends} for name, (shape, ends) in tensors.items()}
    header = json.dumps(entries).encode().ljust(256)
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(hole, os.SEEK_CUR)
        file.write(struct.pack("<2f", 3, 4))
    FileWeights(Contents(_in_files([path]))).fill(target := torch.empty(2), Weight("last", (2,)), (slice(0, 2),))
    path.unlink()
    assert target.tolist() == [3, 4]
