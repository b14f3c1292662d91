import functools
import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported, here and in the ranks


def running(size, kind):
    from ranks import Pool

    pool = Pool(size, kind)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def pool():
    yield from running(8, "gloo")


@pytest.fixture(scope="session")
def queued():
    """Four ranks whose groups behave like NCCL's."""
    yield from running(4, "like nccl")


@pytest.fixture(scope="session")
def world(queued):
    """Runs a function on a world of just four ranks, as device meshes need."""
    return functools.partial(queued.run, 4)
