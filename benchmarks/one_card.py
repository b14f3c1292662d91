"""Rank 0 of 8 on a single GPU. The other ranks are torch's fake process group, and seem to send what they are sent.

Each collective of CUDA tensors is a real NCCL call, on a group of one: it takes NCCL's stream and its time on the host,
and copies within the card. No time is spent on a network.
"""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist

RANKS = 8


@contextlib.contextmanager
def rank_of_eight():
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=dist.HashStore())
    nccl = dist.new_group([0], backend="nccl") if torch.cuda.is_available() else None
    all_to_all, all_reduce = dist.all_to_all_single, dist.all_reduce

    def echo(incoming, outgoing, expected, sent, group, async_op):
        if incoming.is_cuda and len(incoming) == len(outgoing):
            return all_to_all(incoming, outgoing, None, None, nccl, async_op)
        if incoming.is_cpu or not (len(incoming) and len(outgoing)):
            incoming.copy_(outgoing.repeat(1 + len(incoming) // len(outgoing))[: len(incoming)] if len(outgoing) else 0)
            return all_to_all(incoming, outgoing, expected, sent, group, async_op)
        slots = incoming.split(len(outgoing))
        return [all_to_all(slot, outgoing[: len(slot)], None, None, nccl, async_op) for slot in slots][-1]

    def alone(x, op=dist.ReduceOp.SUM, group=None, async_op=False):
        return all_reduce(x, op, nccl if x.is_cuda else group, async_op)

    try:
        with mock.patch.multiple(dist, all_to_all_single=echo, all_reduce=alone):
            yield dist.group.WORLD
    finally:
        torch.compiler.reset()  # NCCL cannot shut down while a CUDA graph holds its kernels
        dist.destroy_process_group()
