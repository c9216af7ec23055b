from functools import cache
from unittest.mock import patch

import pytest
import torch
import transformers

from tests.matrix.choices import FALLBACK
from tests.support.checkpoints import SHAPE, VARIANTS, Checkpoint, Oracle, byte_tokenizer, unsettled

_WIDTHS = ("moe_intermediate_size", "expert_ffn_hidden_size", "shared_expert_intermediate_size", "intermediate_size")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Also a model for the fallback. As in real models, two ranks get whole groups of an expert's inputs."""

    @cache
    def get(name):
        folder = tmp_path_factory.mktemp(name)
        if name == FALLBACK:
            return _stranger(folder)
        family, changes = VARIANTS[name]
        wider = {key: max(changes[key], 64) for key in _WIDTHS if key in changes}
        with patch.dict(VARIANTS, {name: (family, changes | wider)}):
            return Checkpoint(name, folder, by_four=True)

    return get


def _stranger(folder):
    torch.manual_seed(0)
    config = transformers.GPT2Config(**SHAPE | {"num_key_value_heads": None})
    checkpoint = Oracle(unsettled(transformers.GPT2LMHeadModel(config)))
    checkpoint.folder = folder
    checkpoint.model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return checkpoint
