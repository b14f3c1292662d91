"""Ops along the sequence, with no gather. Each sits between two attention calls."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import check
from ranks import group

import cp_compile
from cp_compile.compat.sizes import hint

LENGTH, WIDTH = 48, 6


def attend(x, other=None):
    other = x if other is None else other
    return F.scaled_dot_product_attention(x[:, None], other[:, None], other[:, None])[:, 0]


def conv(x, w, **options):
    return F.conv1d(x.mT, w, w[:, 0, 0], **options).mT


def joined_then_split(x, w):
    text, video = attend(torch.cat([w[:2, :3, :1].expand(-1, -1, WIDTH), x], 1)).split([3, x.shape[1]], 1)
    return video + text.mean(1, keepdim=True)


def class_token(x, w):
    out = attend(torch.cat([w[0, :, :1].T.expand(len(x), 1, -1), x], 1))
    return out[:, 1:] * out[:, 0, None]


def image(x, w):
    picture = x.mT.unflatten(2, (-1, 4))
    return F.conv2d(picture, w[..., None].expand(-1, -1, -1, 3)[:, :, :3], padding=1).flatten(2).mT


def scattered_features(x, w):
    places = (torch.arange(x.shape[1]) % 24 >= 5)[None, :, None] & (torch.arange(2) == 1)[:, None, None]
    features = attend(x[:1, :38].sin() @ w[..., 0])[0]
    return x.masked_scatter(places.expand_as(x), features)


def last_token(x, w):
    return x + x[torch.arange(2), torch.tensor([5, -1])][:, None]


def overwritten(x, w):
    x = x.clone()
    x[:, 3:9] = w[0, :, 0]
    x[:, torch.tensor([0, 20])] = w[1, :, :2].T
    return x


def routed(x, w, undo=False):
    """Each token goes to two of four experts, in sorted order."""
    tokens = x.flatten(0, 1)
    experts, order = (tokens @ w[0]).topk(2).indices.flatten().sort()
    rows = tokens[order // 2].sin() * w[1].T[experts]
    rows = rows[order.argsort()] if undo else torch.empty_like(rows).index_copy(0, order, rows)
    return rows.view(2, -1, 2, WIDTH).sum(2)


OPS = {
    "routed, and gathered back": lambda x, w: routed(x, w, undo=True),
    "causal depthwise convolution": lambda x, w: conv(x, w[:, :1], padding=3, groups=WIDTH)[:, : x.shape[1]],
    "padded, then convolved": lambda x, w: conv(F.pad(x, (0, 0, 3, 0)), w),
    "strided convolution": lambda x, w: conv(x, w[..., :3], stride=2, padding=1),
    "dilated convolution": lambda x, w: conv(x, w, dilation=5, padding=8),
    "patches": lambda x, w: conv(x, w[..., :2], stride=3),
    "shift": lambda x, w: x - F.pad(x, (0, 0, 1, 0))[:, :-1],
    "reflection": lambda x, w: F.pad(x.mT, (2, 3), mode="reflect").mT,
    "cumsum": lambda x, w: x.cumsum(1) / 9,
    "logcumsumexp": lambda x, w: x + x.detach().logcumsumexp(1),
    "roll": lambda x, w: x * x.roll(5, 1),
    "flip": lambda x, w: x + x.flip(1).sin(),
    "softmax": lambda x, w: x.softmax(1) * 30,
    "moments": lambda x, w: (x - x.mean(1, keepdim=True)) / x.std((0, 1)),
    "group norm": lambda x, w: F.group_norm(x.mT, 2, w[0, :, 0], w[1, :, 0]).mT,
    "batch norm": lambda x, w: F.batch_norm(x.mT, None, None, w[0, :, 0], training=True).mT,
    "norms": lambda x, w: x / x.norm(dim=1, keepdim=True) + x.logsumexp(1, True) + x.amin(1, True),
    "maximum and its index": lambda x, w: x * x.max(1, True).values + x.argmin(1, True) / 40,
    "merged tokens": lambda x, w: x.reshape(2, -1, 2 * WIDTH)[..., 3:9],
    "tokens first": lambda x, w: (x.transpose(0, 1).flatten(0, 1) @ w[..., 0]).unflatten(0, (-1, 2)).transpose(0, 1),
} | {
    f.__name__: f for f in (routed, joined_then_split, class_token, image, scattered_features, last_token, overwritten)
}


def _between_attention(name, **options):
    def program(x, w):
        return attend(OPS[name](attend(x) + x, w)).square().mean(1)

    x, w = torch.randn(2, LENGTH, WIDTH).double(), torch.randn(WIDTH, WIDTH, 4).double() / 4
    graph = check(program, x.requires_grad_(), w.requires_grad_(), tolerance=1e-10, **options).graphs[-1]
    gathers = graph.find_nodes(op="call_function", target=cp_compile.ops.gather)
    results = [node.meta["val"][0] for node in gathers]
    return sum(x.is_floating_point() and max(map(hint, x.shape)) > WIDTH for x in results)


@pytest.mark.parametrize("name", OPS)
def test_matches_with_no_gather(pool, name):
    # The one gather is of x's gradient, which the caller gets whole.
    assert pool.run(2, _between_attention, name) == [1] * 2


@pytest.mark.parametrize("name", ["causal depthwise convolution", "class_token"])
def test_with_a_symbolic_length(pool, name):
    pool.run(2, _between_attention, name, dynamic=True)


def _few_tokens_joined():
    def program(text, video):
        out = attend(torch.cat([text, video], 1))
        return out[:, :3].sin(), attend(out[:, 3:])

    check(program, *(torch.randn(2, n, 4, requires_grad=True) for n in (3, 8)), compiler="inductor")


def test_three_text_tokens_joined_to_eight_video_tokens(pool):
    pool.run(2, _few_tokens_joined)


@torch.library.custom_op("tests::scale", mutates_args=())
def scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1) * weight


@torch.library.custom_op("tests::scale_backward", mutates_args=())
def scale_backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    p, inner = x.softmax(-1), grad * weight
    return p * (inner - (p * inner).sum(-1, keepdim=True)), (grad * p).flatten(0, -2).sum(0)


scale.register_fake(lambda x, weight: x.new_empty(x.shape))
scale_backward.register_fake(lambda grad, x, weight: (x.new_empty(x.shape), torch.empty_like(weight)))
scale.register_autograd(
    lambda ctx, grad: scale_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _custom_op():
    def program(x, weight):
        return scale(attend(x), weight)

    inputs = torch.randn(2, LENGTH, WIDTH, requires_grad=True), torch.randn(WIDTH, requires_grad=True)
    with pytest.raises(Exception, match=r"tests.scale.default .* has no sharding rule"):
        check(program, *inputs)
    cp_compile.register_rule(scale, "b s, _ -> b s")
    with pytest.raises(Exception, match="does not fit tensors of shapes"):
        check(program, *inputs)
    cp_compile.register_rule(scale, "... _, _ -> ... _")
    cp_compile.register_rule("tests::scale_backward", "... _, ... _, _ -> ... _, _")
    check(program, *inputs)


def test_a_rule_for_a_custom_op(pool):
    pool.run(2, _custom_op)


def _in_place(x, n):
    x = x.clone()
    x.select(n % 3, n % 2).mul_(2)
    return x.add_(1)


#: Each keeps a cube a cube, and picks its dimensions by a random number.
STEPS = [
    lambda x, n: x.permute(n % 3, (n + 1) % 3, (n + 2) % 3),
    lambda x, n: x.transpose(n % 3, n // 3 % 3),
    lambda x, n: x.flatten(n % 2, n % 2 + 1).sin().reshape(x.shape[0], -1).reshape(x.shape),
    lambda x, n: x.reshape(-1, 2, x.shape[0] // 2).flip(n % 3).reshape(x.shape),
    lambda x, n: x - x.mean(n % 3, keepdim=True),
    lambda x, n: x + x.sum(n % 3).tanh(),
    lambda x, n: x * x.amax((n % 3, (n + 1) % 3)).sigmoid(),
    lambda x, n: torch.cat(x.tensor_split([1 + n % 7], n % 3)[::-1], n % 3),
    lambda x, n: x + x.narrow(n % 3, n % 5, 1),
    lambda x, n: x.cumsum(n % 3) / 3,
    lambda x, n: x.roll(n, n % 3),
    lambda x, n: x.softmax(n % 3) * 5,
    lambda x, n: x @ x.transpose(n % 3, 2) / 8,
    lambda x, n: x + x.transpose(n % 3, (n + 1) % 3),
    lambda x, n: x.sort(n % 3).values,
    lambda x, n: x.index_select(n % 3, torch.arange(len(x)) * n % len(x)),
    lambda x, n: x.clone().copy_(x.narrow(n % 3, 2, 1)) + x,
    _in_place,
    lambda x, n: attend(x) + x,
]


def _random_program(seed):
    rng, size = random.Random(seed), 4 * group().size() + 2 * (seed % 2)
    steps = [(rng.choice(STEPS), rng.randrange(99)) for _ in range(7)]
    steps.insert(rng.randrange(4), (STEPS[-1], 0))

    def program(x, weight):
        values = [x @ weight]
        for step, n in steps:
            values.append(step(values[-1], n))
        return values[-1], values[seed % len(values)].cos().sum(seed % 3)

    inputs = (torch.randn(size, size, size, dtype=torch.float64), torch.randn(size, size, dtype=torch.float64) / 4)
    check(program, *(x.requires_grad_() for x in inputs), strict=False, sharded=False, tolerance=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_around_attention(pool, seed):
    pool.run(2 + seed % 5 // 3, _random_program, seed)
