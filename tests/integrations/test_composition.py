"""Context parallelism beside data and tensor parallelism, in a world of four ranks. Raw gradients are compared."""

import contextlib
import copy
import functools
from unittest import mock

import like_nccl
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from models import GPT, tokens
from oracle import assert_close, attend, check, cp, qkv, recording, slow
from ranks import group
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import cp_compile
from cp_compile.comm.mesh import find_group


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def gradients(model):
    return {f"gradient of {name}": whole(x.grad) for name, x in model.named_parameters()}


def parallelize(model, wrapper, mesh, per_block, once):
    """The documented recipe."""
    options = {"mesh": mesh["cp"], "compiler": "eager", "strict": True}
    for block in model.blocks if per_block else ():
        block.compile(backend="cp", options=options)
    if wrapper == "ddp":
        model = DistributedDataParallel(model, bucket_cap_mb=1)
    else:
        spans = {
            "fsdp": ([mesh["dp"], mesh["cp"]], None),
            "hsdp": ([mesh["cp"]], mesh["dp"]),
            "dp only": ([mesh["dp"]], None),
        }
        meshes, replicate = spans[wrapper]
        for module in (*model.blocks, model):
            fully_shard(module, mesh=cp_compile.join_meshes(*meshes, replicate=replicate))
    model = cp_compile.reduce_once(model) if once else model
    return model if per_block else torch.compile(model, backend="cp", options=options)


def my_part(batch, mesh):
    return batch[list(cp_compile.sampler(batch, mesh["cp"], shuffle=False))]


def eager_bytes(model):
    """Of the parameters after the blocks, whose gradients an eager op sums if only the blocks are compiled."""
    return sum(x.nbytes for x in (*model.norm.parameters(), *model.head.parameters()))


def _data_parallel(wrapper, cp_size, per_block, once):
    model = GPT(width=384 if wrapper == "ddp" else 16, heads=4, layers=1)  # large enough for DDP to split its graph
    reference, mesh = copy.deepcopy(model), mesh_of(dp=4 // cp_size, cp=cp_size)
    program = parallelize(model, wrapper, mesh, per_block, once)
    for _ in range(2):
        ids = tokens(23, batch=4)
        mine = my_part(ids, mesh)
        model.zero_grad()
        reference.zero_grad()
        reference(ids, ids)[1].backward()
        with recording() as record:
            program(mine, mine)[1].backward()
        assert_close(gradients(model), gradients(reference))
        assert [plan.call.group.size for plan in record.attention] == [cp_size]
    return record.bytes_reduced - (eager_bytes(reference) if per_block and cp_size > 1 else 0)


@pytest.mark.parametrize(
    ("wrapper", "cp_size", "per_block", "once"),
    [
        ("ddp", 1, True, False),
        ("ddp", 2, False, False),
        ("ddp", 4, False, True),
        ("ddp", 2, True, True),
        ("fsdp", 1, True, True),
        ("fsdp", 2, True, False),
        ("fsdp", 4, False, True),
        ("hsdp", 2, True, True),
        ("dp only", 2, True, True),
    ],
)
@pytest.mark.slow
def test_one_global_batch_however_it_is_divided(world, wrapper, cp_size, per_block, once):
    reduced = world(_data_parallel, wrapper, cp_size, per_block, once)[0]
    leaves_it_to_the_wrapper = cp_size == 1 or (once and wrapper != "dp only")
    assert reduced <= 16 if leaves_it_to_the_wrapper else reduced > 5000  # the loss and its count, or gradients


def _gradient_bytes(wrapper):
    model, mesh = GPT(layers=1), mesh_of(dp=2, cp=2)
    reference, program = copy.deepcopy(model), parallelize(model, wrapper, mesh, per_block=wrapper == "fsdp", once=True)
    sent = []
    for is_last in (False, False, True):
        ids = tokens(23, batch=2)
        mine = my_part(ids, mesh)
        reference(ids, ids)[1].backward()
        if wrapper == "fsdp":
            model.set_requires_gradient_sync(is_last)
        with contextlib.nullcontext() if is_last or wrapper == "fsdp" else program.no_sync():
            loss = program(mine, mine)[1]
            with torch.profiler.profile(record_shapes=True) as profile:
                loss.backward()
        # Gloo does a reduce-scatter as an all-reduce too.
        reductions = [x for x in profile.events() if x.name in ("gloo:all_reduce", "gloo:reduce_scatter")]
        sent.append(sum(4 * torch.Size(x.input_shapes[0]).numel() for x in reductions))
    assert_close(gradients(model), gradients(reference))
    ours = eager_bytes(reference) if wrapper == "fsdp" else 0
    assert sent == [ours, ours, ours + sum(x.nbytes for x in reference.parameters())]


@pytest.mark.parametrize("wrapper", [slow("fsdp"), "ddp"])
def test_the_recipe_reduces_each_gradient_once_and_nothing_while_accumulating(world, wrapper):
    world(_gradient_bytes, wrapper)


def _outside_the_wrapper():
    """One graph serves a wrapped model, a call that goes round the wrapper, and a parameter with a hook."""
    model, ids, mesh = GPT(layers=1), tokens(23), mesh_of(dp=1, cp=4)
    reference = copy.deepcopy(model)
    for each in (model, reference):
        each.blocks[0].qkv.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    reference(ids, ids)[1].backward()
    for program in (parallelize(model, "ddp", mesh, per_block=True, once=True), model):
        model.zero_grad()
        program(ids, ids)[1].backward()
        assert_close(gradients(model), gradients(reference))
    with pytest.raises(ValueError, match="fully_shard first"):
        cp_compile.reduce_once(reference)


def _passes_that_ddp_ignores():
    model, x = Attention(), torch.randn(2, 23, 16)
    expected = torch.autograd.grad(model(x), list(model.parameters()))
    ddp = cp_compile.reduce_once(DistributedDataParallel(model, process_group=group()))
    program = cp(ddp, fullgraph=False)
    for loss in [program(x), program(x)]:
        loss.backward()
    torch.testing.assert_close([x.grad / 2 for x in model.parameters()], expected)
    model.zero_grad()
    seen = []
    with contextlib.ExitStack() as hooks:
        if group().rank() == 0:
            hooks.enter_context(model.q.weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad + 0)))
        program(x).backward()
    torch.testing.assert_close([x.grad for x in model.parameters()], expected)
    torch.testing.assert_close(seen, [model.q.weight.grad] * (group().rank() == 0))
    torch.testing.assert_close(torch.autograd.grad(program(x), list(model.parameters())), expected)


def test_second_passes_hooks_on_one_rank_and_autograd_grad(queued):
    queued.run(2, _passes_that_ddp_ignores)


def test_gradients_that_no_wrapper_averages_are_still_right(world):
    world(_outside_the_wrapper)


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(2))

    def forward(self, x, document):
        mask = (document[:, None] == document).tril()
        for layer in self.layers:
            x = F.scaled_dot_product_attention(*[layer(x)] * 3, mask)
        return x.square().mean()


def _packed():
    model = Packed()
    reference, program = (
        copy.deepcopy(model),
        cp(DistributedDataParallel(model, process_group=group(), bucket_cap_mb=1), False),
    )
    for length in (300, 333):
        inputs = torch.randn(1, 1, length, 512), torch.arange(length) // 130
        reference(*inputs).backward()
        with recording() as record:
            program(*inputs).backward()
        assert_close(gradients(model), gradients(reference))
        assert len(record.graphs) > 1 and len(record.attention) == 2
        assert all("q, kv]" not in repr(plan.masking.visible) for plan in record.attention)


def test_a_mask_stays_a_formula_where_ddp_cuts_the_graph(queued):
    queued.run(2, _packed)


def _overlap():
    ids, events, held_up = tokens(23), [], like_nccl.device.held_up

    def noting(name, function):
        return lambda *args: events.append(name) or function(*args)

    def start_sum(*args):
        events.append("start")
        return noting("finish", begin(*args))

    cp(attend)(qkv(16)[0])  # a group's first call makes a sum of its own, to connect
    begin, attention = cp_compile.comm.collectives.start_sum, cp_compile.attention.engine.Attention
    with (
        mock.patch("cp_compile.passes.communication.ordering.WORTH_HIDING", 1),
        mock.patch("cp_compile.comm.collectives.start_sum", start_sum),
        mock.patch.object(attention, "backward", noting("attention", attention.backward)),
    ):
        check(GPT(), ids, ids)
    assert like_nccl.device.held_up == held_up
    return " ".join(events)


def test_our_own_sums_travel_between_attention_calls_and_never_ahead_of_one(queued):
    loss, last_layer, first_layer = "start finish", "attention start finish", "attention start start finish finish"
    assert queued.run(2, _overlap)[0] == f"{loss} {last_layer} {first_layer}"


def _meshes():
    mesh = mesh_of(a=2, b=1, c=2)
    assert cp_compile.join_meshes(mesh["c"], mesh["a"]).mesh.tolist() == [0, 1, 2, 3]
    assert cp_compile.join_meshes(mesh["b", "c"], replicate=mesh["a"]).mesh.tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="overlap"):
        cp_compile.join_meshes(mesh["a", "c"], mesh["c"])
    with pytest.raises(ValueError, match="different root meshes"):
        cp_compile.join_meshes(mesh["a"], mesh_of(dp=2, cp=2)["cp"])
    with pytest.raises(ValueError, match="named dimensions"):
        cp_compile.join_meshes(dist.group.WORLD)
    model, x = Attention(), torch.randn(2, 23, 16)
    for part in (mesh, mesh["a", "b"], DeviceMesh("cpu", [[0, 1], [2, 3]])):
        with recording() as record:
            torch.testing.assert_close(cp(model, mesh=part)(x), model(x))
        assert record.attention[0].call.group.size == part.size()
        assert find_group(part)[0] == record.attention[0].call.group  # a recompile starts no new group
    return [list(cp_compile.sampler(range(4), part, shuffle=False)) for part in (mesh["a"], mesh["c"], mesh, None)]


def test_meshes_and_samplers(world):
    even, odd, everything = [0, 2], [1, 3], [0, 1, 2, 3]
    assert world(_meshes) == [[a, c, everything, everything] for c in (even, odd) for a in (even, odd)]


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.norm = torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)
        self.q, self.k, self.v, self.out = (torch.nn.Linear(16, 16, bias=False) for _ in range(4))

    def forward(self, x):
        x = self.norm(self.enter(x))
        q, k, v = (each(x).unflatten(-1, (-1, 4)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mask = torch.full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
        mask = DTensor.from_local(mask, q.device_mesh) if isinstance(q, DTensor) else mask
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)).sin().mean()


def _tensor_parallel(style):
    batch = 1 if style == "dtensor" else 2  # on a CPU, torch 2.11's DTensor can do no more, even eagerly
    model, x, mesh = Attention(), torch.randn(batch, 36, 16), mesh_of(cp=2, tp=2)
    reference = copy.deepcopy(model)
    expected = reference(x)
    expected.backward()
    layout = Shard(1) if style == "sequence" else Replicate()
    plan = {name: ColwiseParallel(input_layouts=layout, use_local_output=style != "dtensor") for name in "qkv"}
    plan["out"] = RowwiseParallel()
    if style == "sequence":
        plan |= {"enter": RowwiseParallel(input_layouts=Replicate(), output_layouts=layout), "norm": SequenceParallel()}
    parallelize_module(model, mesh["tp"], plan)
    if style == "fsdp":
        model.compile(backend="cp", options={"mesh": mesh["cp"], "compiler": "eager", "strict": True})
        program = cp_compile.reduce_once(fully_shard(model, mesh=mesh["cp"]))
    else:
        program = cp(model, mesh=mesh["cp"])
    with recording() as record, sdpa_kernel(SDPBackend.MATH):  # DTensor knows no other on a CPU
        loss = program(x)
        loss.backward()
    torch.testing.assert_close(loss, expected)
    assert_close(gradients(model), gradients(reference))
    assert (record.attention[0].call.heads, record.attention[0].call.group.size) == (2, 2)


@pytest.mark.parametrize("style", ["local", "dtensor", "sequence", "fsdp"])
@pytest.mark.slow
def test_tensor_parallelism(world, style):
    world(_tensor_parallel, style)


def _memory_budget():
    ids = tokens(53)
    with torch._functorch.config.patch(activation_memory_budget=0.5), torch.profiler.profile() as profile:
        assert len(check(GPT(layers=1), ids, ids).attention) == 1
    return [x.name() for x in profile.profiler.kineto_results.events() if x.name().startswith("c10d::")]


def test_a_memory_budget_with_uneven_shards_keeps_one_order(world):
    first, *others = world(_memory_budget)
    assert first and others == [first] * 3


def _checkpointed(selective, inside):
    saved = (torch.ops.aten.addmm.default, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)

    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op in saved else CheckpointPolicy.PREFER_RECOMPUTE

    extra = {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy)} if selective else {}
    block, x = GPT().blocks[0], torch.randn(2, 23, 16, requires_grad=True)
    inner = block if inside else cp(block)

    def program(x):
        return checkpoint(inner, x, use_reentrant=False, **extra)

    leaves, program = [x, *block.parameters()], cp(program) if inside else program
    expected = torch.autograd.grad(block(x).sin().sum(), leaves)
    for _ in range(3):
        with recording() as record:
            torch.testing.assert_close(torch.autograd.grad(program(x).sin().sum(), leaves), expected)
    assert [plan.call.group.size for plan in record.attention] == [4] * (1 if inside else 2)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("selective", [False, True])
def test_attention_only_inside_a_checkpoint(world, selective, inside):
    world(_checkpointed, selective, inside)


def train(cp_size, steps, folder, load):
    """Clipped steps on fixed global batches. With no `cp_size` it is the plain program on one device."""
    torch.manual_seed(0)
    model, batches = GPT(layers=1), [tokens(23, batch=2) for _ in range(4)]
    mesh = cp_size and mesh_of(dp=4 // cp_size, cp=cp_size)
    model = parallelize(model, "fsdp", mesh, per_block=True, once=True) if mesh else model
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder, no_dist=not mesh)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in steps:
        ids = my_part(batches[step], mesh) if mesh else batches[step]
        model(ids, ids)[1].backward()
        assert whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)) > 0.1
        optimizer.step()
        optimizer.zero_grad()
    if folder and not load:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)
    return {name: whole(x).tolist() for name, x in model.state_dict().items()}


@pytest.mark.slow
def test_a_clipped_run_saved_at_cp_2_resumes_at_cp_4_and_on_one_device(world, tmp_path):
    expected = train(None, range(4), None, False)
    world(train, 2, range(2), tmp_path, False)
    for resumed in (world(train, 4, range(2, 4), tmp_path, True)[0], train(None, range(2, 4), tmp_path, True)):
        assert_close(*({name: torch.tensor(x) for name, x in each.items()} for each in (resumed, expected)))
