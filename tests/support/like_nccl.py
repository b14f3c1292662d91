"""Makes a process's gloo groups treat our collectives as NCCL would, with CPU tensors in the place of a GPU's.

- A group has one queue. A collective ends only after those ahead of it.
- Starting a collective never blocks, and waiting for one is not watched: only the device waits.
- A receive buffer holds NaN, and a send buffer must stay as it is, until the collective is waited for.
- Tensors over the host's own memory, as `torch.frombuffer` makes them, stand for CPU tensors. They are refused.
- Whatever is read back from the device comes with an event. `device.waits` counts how often the host needs one.
"""

import collections
import math
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from cp_compile.comm import group as group_module
from cp_compile.comm import state, transfer
from cp_compile.compat.tensors import real_tensors


class Device:
    def __init__(self):
        self.queues = collections.defaultdict(collections.deque)
        self.events, self.last_seen, self.waits = 0, 0, 0
        #: Exchanges that were queued behind a sum that nobody had waited for.
        self.held_up = 0
        #: The seconds after which the host goes on without a result, as it does at once on a GPU.
        self.patience = math.inf
        self.is_stuck = False


device = Device()


class Work:
    def __init__(self, group, start, result, source):
        self.queue, self.result, self.source = device.queues[group], result, source
        self.is_sum = result is source
        device.held_up += not self.is_sum and any(work.is_sum for work in self.queue)
        with real_tensors():
            self.sent = source.clone()
            self.arriving = self.sent if self.is_sum else torch.empty_like(result)
            self.work = start(self.arriving, self.sent)
            result.view(-1).view(torch.uint8).fill_(255)
        self.queue.append(self)

    def wait(self, *timeout):
        assert not timeout, "that would block the host"
        while self in self.queue and not device.is_stuck:
            first, begin = self.queue[0], time.monotonic()
            while device.patience < math.inf and not first.work.is_completed():
                if time.monotonic() - begin > device.patience:
                    device.is_stuck = True
                    return
                time.sleep(0.01)
            first.work.wait(timedelta(seconds=300))
            self.queue.popleft()
        if not device.is_stuck:
            with real_tensors():
                assert self.is_sum or self.source.equal(self.sent), "a send buffer was written to too early"
                self.result.copy_(self.arriving)


class Event:
    def __init__(self, _):
        device.events += 1
        self.number, self.can_happen = device.events, not device.is_stuck

    def query(self):
        """The first look at an event finds it pending, unless a later one is known to have happened."""
        if self.number > device.last_seen and self.can_happen:
            device.last_seen, device.waits = self.number, device.waits + 1
            return False
        return self.can_happen


def is_on_host(x):
    return not x.untyped_storage().resizable()


def install():
    all_to_all, all_reduce, gloo_group, hosts = dist.all_to_all_single, dist.all_reduce, state.gloo_group, []

    def host_group(*args):
        hosts.append(gloo_group(*args))
        return hosts[-1]

    def queued_all_to_all(incoming, outgoing, expected, sent, group, async_op):
        if group in hosts:
            return all_to_all(incoming, outgoing, expected, sent, group, async_op)
        assert not is_on_host(outgoing), "No backend type associated with device type cpu"
        return Work(group, lambda *buffers: all_to_all(*buffers, expected, sent, group, True), incoming, outgoing)

    def queued_all_reduce(x, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if not async_op:  # the program's own
            return all_reduce(x, op, group)
        return Work(group, lambda total, _: all_reduce(total, op, group, True), x, x)

    dist.all_to_all_single, dist.all_reduce, state.gloo_group = queued_all_to_all, queued_all_reduce, host_group
    state.backends_of = group_module.backends_of = lambda group: {"cuda": "nccl"}
    transfer.is_on_host, transfer.event_behind = is_on_host, Event
