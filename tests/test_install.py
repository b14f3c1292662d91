"""The package as users get it: installed outside the checkout, and launched by torchrun."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

#: No import of ours, and no process group.
SCRIPT = """
import sys, torch, torch.nn.functional as F

def attend(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)

torch.manual_seed(0)
x = torch.randn(1, 2, 53, 8)
out = torch.compile(attend, backend="cp", options={"compiler": "eager", "outputs": "sharded"})(x)
assert out.local.shape[2] in (26, 27)
torch.testing.assert_close(out + 0, attend(x))
assert sys.modules["cp_compile.passes"].__file__.startswith(sys.argv[1]) and "passes" not in sys.modules
"""


def run(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_wheel_runs_under_torchrun(tmp_path):
    source, target = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, source)
    assert not (target / "passes").exists()
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    environment = os.environ | {"PYTHONPATH": str(target), "GLOO_SOCKET_IFNAME": "lo"}
    run("-m", *launcher, "train.py", str(target), cwd=tmp_path, env=environment)
