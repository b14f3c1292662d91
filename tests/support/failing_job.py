"""Jobs of four ranks in which rank 2 goes wrong after one good step. Each rank logs to ``<folder>/<fault>.<rank>``.

All jobs run at once, forked from one process, since importing torch takes longer than they do.
"""

import atexit
import gc
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import like_nccl
import torch
import torch.distributed as dist
import torch.nn.functional as F

import cp_compile
from cp_compile.attention import engine
from cp_compile.passes import aot

TIMEOUT = 3
#: These must be noticed at once, so they keep the default timeout of about half an hour.
NOTICED = ("dies", "raises", "raises_in_forward", "skips_a_call", "skips_backward", "branches", "gathers_alone")
NOTICED += ("waits_elsewhere",)
FAULTS = (*NOTICED, "stalls", "freezes", "raises_in_backward", "compiles_slowly", "all_raise", "interrupted")


def attend(x, sign=1):
    out = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    return out.sin() if sign > 0 else out.cos()


def step(program, number, length=24, sign=1, backward=True):
    """Logs the number only if the gradient is right."""
    x = torch.randn(1, 2, length, 4, generator=torch.Generator().manual_seed(number)).requires_grad_()
    out = program(x, sign)
    if backward:
        out.local.sum().backward()
        if like_nccl.device.is_stuck:  # a GPU's host would run on, until it next reads from the device
            return out
        torch.testing.assert_close(x.grad, torch.autograd.grad(attend(x, sign).sum(), x)[0])
        print(f"step {number} done", flush=True)
    return out


def survive_an_error_in(method, program):
    with mock.patch.object(engine.Attention, method, side_effect=MemoryError("no room")):
        try:
            step(program, 1)
        except MemoryError:
            print("skipped a batch", flush=True)


def slowly(function):
    return lambda *args: time.sleep(3 * TIMEOUT) or function(*args)


def go_wrong(fault, program):
    if fault in ("dies", "freezes"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "dies" else signal.SIGSTOP)
    elif fault == "raises":
        raise ValueError("a corrupt sample")
    elif fault.startswith("raises_in_"):
        survive_an_error_in(fault.removeprefix("raises_in_"), program)
    elif fault in ("stalls", "interrupted"):
        time.sleep(600)  # the stall
    elif fault == "waits_elsewhere":
        dist.barrier()
    elif fault == "skips_backward":
        step(program, 1, backward=False)
    elif fault == "branches":
        step(program, 1, sign=-1)
    elif fault == "gathers_alone":
        print(step(program, 1).mean())
    elif fault == "compiles_slowly":
        torch.compiler.reset()
        with mock.patch.object(aot, "inspect", slowly(aot.inspect)):
            step(program, 1)


def leave():
    """Freeing the group would wait for any collective that is pending. The rest of shutting down is only slow."""
    dist.destroy_process_group()
    gc.collect()
    os._exit(int(hasattr(sys, "last_value")))


def rank_main(fault, rank, folder, ready, kind):
    log = os.open(folder / f"{fault}.{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    atexit.register(leave)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if kind == "like nccl":
        like_nccl.install()
    dist.init_process_group("gloo", f"file://{folder}/{fault}.store", world_size=4, rank=rank)
    cp_compile.config.gather_timeout = TIMEOUT
    cp_compile.config.timeout = None if fault in (*NOTICED, "interrupted", "all_raise") else TIMEOUT
    program = torch.compile(attend, backend="cp", options={"compiler": "eager"})
    step(program, 0)
    ready.wait(150)
    if fault.startswith("raises_in_"):
        like_nccl.device.patience = 1.0
    if fault == "all_raise":
        survive_an_error_in("backward", program)
        survive_an_error_in("forward", program)
    elif rank == 2:
        go_wrong(fault, program)
    else:
        step(program, 1)
    step(program, 2)


def supervise(children, folder, ready):
    """Records the exit codes. A rank that is still there at the end has None."""
    ready.wait(150)
    time.sleep(1)
    for rank in range(4):
        os.kill(children["interrupted", rank], signal.SIGINT)
    codes, deadline = {}, time.monotonic() + 90
    stuck = {("stalls", 2), ("freezes", 2)}
    while set(children) - set(codes) - stuck and time.monotonic() < deadline:
        for key in set(children) - set(codes):
            process, status = os.waitpid(children[key], os.WNOHANG)
            codes |= {key: os.waitstatus_to_exitcode(status)} if process else {}
        time.sleep(0.1)
    (folder / "codes").write_text(json.dumps({f: [codes.get((f, rank)) for rank in range(4)] for f in FAULTS}))
    for key in set(children) - set(codes):
        os.kill(children[key], signal.SIGKILL)
        os.waitpid(children[key], 0)


def main(folder, kind):
    # Loads the compiler. A backward pass would start threads that forbid forking.
    torch.compile(attend, backend="cp", options={"compiler": "eager"})(torch.ones(1, 1, 8, 4))
    torch.compiler.reset()
    gc.freeze()
    ready, children = multiprocessing.get_context("fork").Barrier(4 * len(FAULTS) + 1), {}
    for key in [(fault, rank) for fault in FAULTS for rank in range(4)]:
        if not (process := os.fork()):
            return rank_main(*key, folder, ready, kind)
        children[key] = process
    supervise(children, folder, ready)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
