"""Has Inductor generate CUDA code for an H100 that is not there, and Triton compile it. Nothing is run.

Needs a process of its own, without TRITON_INTERPRET. Autograd refuses fake CUDA tensors where there is no driver,
so a program is traced on the CPU, and its graphs move to the card after the partitioner. Passes before that point,
such as decompositions, therefore make the CPU's choices.
"""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import triton
from offline_card import Driver
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from torch._subclasses import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.testing._internal.distributed.fake_pg import FakeStore

from cp_compile.backend import backend
from cp_compile.compat.inductor import inductor_config
from cp_compile.compat.tensors import detect_fake_mode, enable_python_dispatcher
from cp_compile.passes import aot

#: Stands for the card while tracing. The index tells it from the host, where some values must stay.
STAND_IN = torch.device("cpu", 0)
CARD = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)


@contextlib.contextmanager
def _an_h100(kernels):
    """Records each kernel in `kernels` instead of loading it, with a cubin for each of its candidate shapes."""

    def build(kernel, *_, **__):
        kernel._precompile_worker()
        binaries = [result.kernel for result in kernel.compile_results]
        cubins = [{"card": x.metadata.target.arch, "bytes": len(x.asm["cubin"])} for x in binaries]
        kernels.append({"source": kernel.fn.src, "sizes": kernel.size_hints, "cubins": cubins})

    answers = {
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: H100,
        "is_bf16_supported": lambda including_emulation=True: True,
    }
    triton.runtime.driver.set_active(Driver(90))
    with (
        mock.patch.multiple(torch.cuda, **answers),
        mock.patch.multiple(CudaInterface, **{name: staticmethod(x) for name, x in answers.items()}),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", answers["get_device_properties"]),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch.object(triton_helpers, "set_driver_to_gpu"),
        mock.patch.object(CachingAutotuner, "precompile", build),
    ):
        yield


def _move_to_card(module, inputs):
    """Changes `module` in place, and returns its inputs."""
    mode = detect_fake_mode(inputs)

    def moved(x):
        if isinstance(x, torch.Tensor) and x.device == STAND_IN:
            with mode:
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CARD)
        return CARD if isinstance(x, torch.device) and x == STAND_IN else x

    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
    module.recompile()
    inputs = list(map(moved, inputs))
    with torch.no_grad(), enable_python_dispatcher():
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*inputs)
    return inputs


class _Compiled(BaseException):
    pass


def compile_for_h100(build, ranks, **how):
    """The code and the kernels of rank 0, by pass.

    `build(device)` returns a program and its arguments. It runs on fake tensors, so they take no memory.
    `how` goes to the backend.
    """
    passes = {}

    def on_card(module, inputs, **kwargs):
        kernels = []
        with _an_h100(kernels):
            compiled = compile_fx_inner(module, _move_to_card(module, inputs), **kwargs)
        name = "backward" if kwargs.get("is_backward") else "forward"
        passes[name] = {"code": compiled.source_code, "kernels": kernels}
        return compiled

    def compile_and_stop(module, inputs):
        backend(module, inputs, **how)
        raise _Compiled

    with FakeTensorMode():
        program, *args = build(STAND_IN)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with (
            fresh_cache(),
            inductor_config.patch(compile_threads=1, fx_graph_cache=False, use_static_cuda_launcher=False),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
            mock.patch.object(aot, "compile_fx", functools.partial(compile_fx, inner_compile=on_card)),
            contextlib.suppress(_Compiled),
        ):
            torch.compile(program, backend=compile_and_stop, fullgraph=True)(*args)
    finally:
        dist.destroy_process_group()
    return passes
