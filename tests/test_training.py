"""What training and serving scripts do around a model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import GPT, Block, causal_lm, tokens
from oracle import assert_close, check, cp, recording, relative_error, results
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from cp_compile import ShardedTensor, full, ops


def gradients(model):
    return {f"gradient of {name}": x.grad for name, x in model.named_parameters() if x.grad is not None}


def _mixed_precision(dtype):
    """Two micro-batches a step, under a gradient scaler. The oracle is the float32 program."""
    original, batches = GPT(layers=1), [tokens(29) for _ in range(2)]

    def step(wrap, enabled):
        model, scaler = copy.deepcopy(original), torch.amp.GradScaler("cpu", 2.0**10, enabled=enabled)
        program, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for ids in batches:
            with torch.autocast("cpu", dtype, enabled):
                logits, loss = program(ids, ids)
            assert logits.dtype == (dtype if enabled else torch.float32)
            loss /= 2
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        return torch.cat([x.grad.flatten() for x in model.parameters()])

    exact, eager = step(lambda x: x, False), step(lambda x: x, True)
    assert relative_error(step(cp, False), exact) < 1e-5
    with recording() as record:
        assert relative_error(step(cp, True), exact) < 2 * relative_error(eager, exact)
    assert record.attention[0].call.widths.item_bytes == 2 and record.attention[0].call.q_layout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_autocast_scaler_and_accumulation(pool, dtype):
    pool.run(2, _mixed_precision, dtype)


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True)


def _functions_and_hooks():
    def halve(module, inputs, out):
        out.register_hook(lambda grad: grad / 2)
        return CentredGradient.apply(out * 5) - inputs[0].amax(1, keepdim=True)

    model = nn.Sequential(Block(8, 2), Block(8, 2)).double()
    model[0].register_forward_hook(halve)
    model[1].register_forward_pre_hook(lambda module, inputs: (inputs[0].tanh(),))
    model[1].qkv.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    check(model, torch.randn(2, 23, 8).double())


def test_custom_functions_and_hooks(pool):
    pool.run(3, _functions_and_hooks)


def _branch_on_the_mean(offset):
    block = Block(8, 2)

    def program(x):
        hidden = block(x)
        return hidden.sin() if hidden.mean() > 0 else hidden.cos()

    x = torch.randn(1, 16, 8) + offset
    x[:, 4:12] -= 10 * offset  # the two ranks' own means differ in sign
    check(program, x.requires_grad_(), fullgraph=False)


@pytest.mark.parametrize("offset", [1.0, -1.0])
def test_all_ranks_branch_on_the_global_mean(pool, offset):
    pool.run(2, _branch_on_the_mean, offset)


def _experts():
    model = causal_lm(
        "Mixtral", num_hidden_layers=1, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0
    )
    ids = torch.where(torch.arange(32) // 8 % 3 == 0, 1, 2).expand(2, -1)  # each rank holds one kind of token
    record = check(model, kwargs={"input_ids": ids, "labels": ids, "use_cache": False})
    assert (2 * 32 * 2, 16) not in record.shapes()  # no rank holds every routed token
    assert not [node for node in record.graphs[-1].nodes if node.target in (ops.pull, ops.push)]  # and none travels


def test_experts_with_a_balance_loss(pool):
    pool.run(2, _experts)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def _lora():
    model, ids = GPT(layers=1).requires_grad_(False), tokens(23)
    model.blocks[0].qkv = Adapted(model.blocks[0].qkv)
    check(model, ids, ids)
    cp(model)(ids, ids)[1].backward()
    return sorted(name.split("qkv.")[-1] for name in gradients(model))


def test_adapters_on_a_frozen_base(pool):
    assert pool.run(2, _lora)[0] == ["down.bias", "down.weight", "up.bias", "up.weight"]


def _per_block(checkpointing):
    model, ids = causal_lm(num_hidden_layers=3, use_cache=False).train(), tokens(37)
    arguments, parameters = {"input_ids": ids, "labels": ids}, dict(model.named_parameters())
    expected = results(model, (), arguments, parameters)
    for layer in model.model.layers:
        layer.compile(backend="cp", fullgraph=True, options={"compiler": "eager", "strict": True})
    if checkpointing:
        model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    results(model, (), arguments, parameters)
    with torch.profiler.profile() as profile, recording() as record:
        assert_close(results(model, (), arguments, parameters), expected)
    assert len(record.attention) == 3 * (1 + checkpointing)
    return [
        event.name()
        for event in profile.profiler.kineto_results.events()
        if event.name().startswith("cp_compile::gather")
    ]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_blocks_compiled_one_by_one_gather_only_at_the_ends(pool, checkpointing):
    # The last block's output for the eager head, and the first block's input gradient.
    assert pool.run(2, _per_block, checkpointing)[0] == ["cp_compile::gather_output", "cp_compile::gather"]


def _generate(sample):
    model, prompt = causal_lm(num_hidden_layers=1).eval(), tokens(9)
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": sample, "pad_token_id": 0}
    settings |= {"return_dict_in_generate": True, "output_logits": True, "attention_mask": torch.ones_like(prompt)}
    torch.manual_seed(1)
    expected = model.generate(prompt, **settings)
    model.forward = cp(model.forward, outputs="sharded")
    torch.manual_seed(1)
    with recording() as record:
        actual = model.generate(prompt, **settings)
    assert actual.sequences.equal(expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits)
    keys = actual.past_key_values.layers[0].keys
    assert isinstance(keys, ShardedTensor) and keys.local.shape[2] in (6, 7)
    torch.testing.assert_close(full(keys), expected.past_key_values.layers[0].keys)
    return len(record.attention)


@pytest.mark.parametrize("sample", [False, True])
def test_generation_keeps_the_cache_sharded(pool, sample):
    assert pool.run(2, _generate, sample) == [1, 1]  # only the prompt needs a plan


def _random_ops():
    def program(x):
        out = F.scaled_dot_product_attention(x, x, x)
        return out * 0 + torch.randn_like(out), torch.bernoulli(out * 0 + 0.25), out * 0 + torch.rand(1, 1, 64, 1)

    with recording() as record:
        normal, coins, column = full(cp(program, outputs="sharded")(torch.ones(1, 4, 64, 64)))
    assert (1, 4, 64, 64) not in record.shapes()
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03 and abs(coins.mean() - 0.25) < 0.02
    assert column.unique().numel() == 64
    return normal.sum().item()


def test_random_tensors_are_drawn_in_shards(pool):
    assert pool.run(2, _random_ops)[0] == pool.run(3, _random_ops)[2]
