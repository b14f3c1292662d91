"""Whole training jobs: the examples, two nodes under torchrun, and a long run."""

import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from oracle import cp, recording
from ranks import launched
from torch.utils.data import default_collate

import cp_compile


def _fsdp_example(folder, cp_size, steps):
    import train_fsdp

    with launched(), recording() as record:
        losses = train_fsdp.train(folder, cp_size, steps, length=256, layers=1)
    assert {plan.call.group.size for plan in record.attention} == {cp_size}
    assert record.bytes_reduced < 100, record.bytes_reduced
    assert all("q, kv]" not in repr(plan.masking.visible) for plan in record.attention)  # no dense mask
    return losses


@pytest.mark.slow
def test_the_fsdp_example_resumes_and_follows_one_device(world, tmp_path):
    import train_fsdp

    losses = world(_fsdp_example, tmp_path, 2, 2)[0] + world(_fsdp_example, tmp_path, 4, 4)[0]
    model = train_fsdp.make_model(layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, found in enumerate(losses):
        loss = model(**default_collate([train_fsdp.packed(4 * step + i, 256) for i in range(4)])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert found == pytest.approx(loss.item(), rel=1e-5)
    assert len(losses) == 4


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["trainer", "accelerate_loop", "lightning_module"])
def test_a_trainers_example_runs_sharded(name, tmp_path):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CP_COMPILE_COMPILER": "eager", "CP_COMPILE_STRICT": "1"}
    done = subprocess.run(
        [sys.executable, *launcher, script], cwd=tmp_path, env=os.environ | variables, capture_output=True, timeout=400
    )
    assert done.returncode == 0 and b"loss" in done.stdout and b"ShardingWarning" not in done.stderr, (
        done.stderr.decode()
    )


TWO_NODES = """
import copy, os, pathlib, sys, torch
from models import GPT, tokens
from ranks import launched
from oracle import recording

torch.manual_seed(0)
model = GPT(layers=1)
reference = copy.deepcopy(model)
compiled = torch.compile(model, backend="cp", options={"strategy": "hybrid", "compiler": "eager"})
for _ in range(3):
    ids = tokens(53)
    with recording() as record:
        for each in (reference, compiled):
            each.zero_grad()
            each(ids, ids)[1].backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
torch.testing.assert_close(model.state_dict(), reference.state_dict())
(plan,) = record.attention
assert (plan.cost.schedule.strategy, plan.problem.ranks, plan.problem.ranks_per_node) == ("hybrid", 4, 2)
pathlib.Path(f"trained.{os.environ['RANK']}").touch()
while True:
    compiled(ids, ids)[1].backward()
"""


@pytest.mark.slow
def test_two_nodes_train_with_hybrid_until_ctrl_c(tmp_path):
    (tmp_path / "train.py").write_text(TWO_NODES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    path = os.pathsep.join(
        [
            str(Path(__file__).parent),
            str(Path(__file__).parents[1] / "support"),
            str(Path(cp_compile.__file__).parent.parent),
        ]
    )
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    launchers = [
        psutil.Popen(
            [sys.executable, *command.split(), f"--node-rank={node}", "train.py"], cwd=tmp_path, env=environment
        )
        for node in range(2)
    ]
    deadline = time.monotonic() + 300
    while len(list(tmp_path.glob("trained.*"))) < 4 and time.monotonic() < deadline:
        if any(launcher.poll() is not None for launcher in launchers):
            break
        time.sleep(0.2)
    alive = [launcher for launcher in launchers if launcher.poll() is None]
    everyone = [*alive, *(child for launcher in alive for child in launcher.children(recursive=True))]
    for launcher in alive:
        launcher.send_signal(signal.SIGINT)
    _, left = psutil.wait_procs(everyone, 25)  # torchrun would kill a stuck rank after 30 s
    for process in left:
        process.kill()
    assert len(list(tmp_path.glob("trained.*"))) == 4 and len(everyone) >= 6 and not left


def _long_run():
    layer, sizes = torch.nn.Linear(8, 8), []

    def loss(x, document, is_token):
        index, x = torch.arange(x.shape[2]), layer(x)
        seen = (index <= index[:, None]) & (document == document[:, None]) & (is_token | (index == index[:, None]))
        return F.scaled_dot_product_attention(x, x, x, seen).square().mean()

    program, optimizer = cp(loss), torch.optim.SGD(layer.parameters(), 0.01)
    for step in range(500):
        length = int(torch.randint(9, 160, ()))
        inputs = torch.randn(2, 2, length, 8), (torch.rand(length) < 0.02).cumsum(0), torch.rand(length) < 0.9
        with torch.compiler.set_stance("fail_on_recompile" if step >= 3 else "default"):
            found = program(*inputs)
        torch.testing.assert_close(found, loss(*inputs))
        found.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (250, 499):  # by then, torch has filled its own bounded caches
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            sizes.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
    (blocks, resident), (later_blocks, later_resident) = sizes
    assert later_blocks - blocks < 2000 and later_resident - resident < 8 << 20, sizes


@pytest.mark.slow
def test_500_steps_of_changing_lengths_and_masks_leak_nothing_and_compile_nothing(pool):
    pool.run(2, _long_run)
