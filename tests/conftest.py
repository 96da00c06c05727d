import gc
import os
import random
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from loguru import logger

import checkpoints
import reciter
from embedded import Embedded
from servers import MINILM, RERANKER, SMOL

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logger.remove()  # Servers in this process keep their own lines.
os.environ["DEVICE"] = "cpu"  # Also on a machine with a GPU. The tests in gpu/ ask for that.


def pytest_collection_finish():
    """Otherwise collections walk all that torch and transformers imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers in every run, and so does a server in this process for a request with no seed."""
    random.seed(0)
    torch.default_generator.manual_seed(0)
    with mock.patch("secrets.randbelow", random.Random(0).randrange):
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return checkpoints.save(checkpoints.random_model(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_copy(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with Embedded(tiny_folder) as server:
        yield server


@pytest.fixture(scope="session")
def smol():
    with Embedded(SMOL) as server:
        yield server


@pytest.fixture(scope="module")
def minilm():
    with Embedded(MINILM) as server:
        yield server


@pytest.fixture(scope="module")
def marco():
    with Embedded(RERANKER) as server:
        yield server


@pytest.fixture(scope="session")
def reciter_folder(tmp_path_factory):
    return reciter.save(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="session")
def agent(reciter_folder):
    with Embedded(reciter_folder, "--served-model-name", "agent") as server:
        yield server
