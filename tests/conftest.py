import functools
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported, here and in the ranks


@pytest.fixture(scope="session")
def pool():
    from ranks import Pool

    pool = Pool(8)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def world():
    """Runs a function on a world of just four ranks, as device meshes need."""
    from ranks import Pool

    pool = Pool(4)
    yield functools.partial(pool.run, 4)
    pool.close()
