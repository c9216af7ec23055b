import gc
import logging
import os

import pytest
import torch

from tests.support.interpreter import hasten

LONGEST_FILES = ("test_matrix.py", "test_compile.py", "test_build.py", "test_same_answers.py", "test_drafts.py")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # the GPU's kernels then run on the CPU; must be set before they are imported
    hasten()
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)  # or one worker would run them alone at the end
    gc.collect()
    gc.freeze()  # every engine ends with a collection, which would walk all that the tests import


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not os.environ.get("LONG"):
        pytest.skip("set LONG=1")
    back_end = item.callspec.params.get("back_end", "cuda") if hasattr(item, "callspec") else "cuda"
    if item.get_closest_marker("gpu") and back_end == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=torch.cuda.is_available())
def free_gpu_memory():
    """The workers share one card."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def default_log_level():
    """`plait serve` and the option `log_level` set it for the whole process."""
    yield
    logging.getLogger("plait").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the tiny checkpoint of that name, written by transformers. `by_four` gives it heads for four ranks."""
    from tests.support.checkpoints import Checkpoint

    made = {}

    def get(name="llama", by_four=False):
        if (name, by_four) not in made:
            made[name, by_four] = Checkpoint(name, tmp_path_factory.mktemp(name), by_four)
        return made[name, by_four]

    return get


@pytest.fixture(scope="session")
def engine(tiny):
    import plait

    with plait.Engine(model_path=tiny().folder, dtype="float32", max_total_tokens=4096) as running:
        yield running
