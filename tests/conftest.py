import gc
import json
import os
import random
import shutil
import sys
from functools import cache

import pytest
import torch

from megatron.cli import preprocess
from tests import ranks
from tests.training.runs import ADAM, MODELS, layout, pretrain

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
torch.set_num_threads(1)  # the tensors are tiny, and the ranks need the cores


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _no_idle_wide_pools():
    """gloo keeps a polling thread for each group of each rank, so eight idle ranks slow every later test down."""
    yield
    ranks.close_pools(larger_than=4)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Runs the test with each device as torch's default."""
    with torch.device(request.param):
        yield torch.empty(0).device


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Short documents of runs of numbers, which a model can learn."""
    folder, rng = tmp_path_factory.mktemp("corpus"), random.Random(0)
    documents = [range(start, start + rng.randint(1, 20)) for start in rng.choices(range(80), k=400)]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": " ".join(map(str, d))}) + "\n" for d in documents))
    options = f"--input {folder}/text.jsonl --output-prefix {folder}/c --tokenizer-type NullTokenizer --vocab-size 100"
    preprocess.main([*options.split(), "--append-eod", "--workers", "1"])
    return folder / "c_text_document"


@pytest.fixture(scope="session")
def one_process(corpus, tmp_path_factory):
    """The result and the saved folder of a run with these flags."""

    @cache
    def run(*flags):
        folder = tmp_path_factory.mktemp("one")
        return pretrain(1, corpus, *flags, f"--save {folder}"), folder

    return run


@pytest.fixture(scope="session")
def _two_saves(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    pretrain(2, corpus, MODELS["gpt"], ADAM, layout(2), f"--save {folder} --save-interval 1 --exit-interval 2")
    return folder


@pytest.fixture
def saved(_two_saves, tmp_path):
    """A run's folder, with the first two of its three iterations."""
    return shutil.copytree(_two_saves, tmp_path / "saved")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that live to the end, and each full collection would walk through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    ranks.close_pools()
    gc.unfreeze()  # or Triton reports its frozen objects as leaks
