"""A sample of ``make zoo``."""

import pytest
from architectures import ARCHITECTURES
from epochs import epoch
from oracle import exhaustive
from ranks import group


def _epoch(name):
    return epoch(ARCHITECTURES[name], group())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ViT", exhaustive("Wan 2.1"), exhaustive("LLaVA"), exhaustive("DiT")])
def test_an_epoch(pool, name):
    for outcome in pool.run(2, _epoch, name, timeout=600):
        assert outcome.error < 1e-5 and outcome.bfloat16_error < 2 and outcome.share >= 0.95
