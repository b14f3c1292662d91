"""A sample of ``make zoo``."""

import pytest
from ranks import group
from zoo import evaluate


def _evaluate(name):
    return evaluate(name, group())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ViT", "Wan 2.1"])
def test_architecture(pool, name):
    for error, share, _ in pool.run(2, _evaluate, name):
        assert error < 1e-5 and share >= 0.95
