"""Caches as programs write them for themselves: rolling in a fixed buffer, or growing by concatenation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, check, cp, recording, relative_error, results, slow
from ranks import group

import cp_compile

BLOCK = 37


def rolling(x, cache, filled):
    """Tokens come before heads. The first block stays, and the others move up once the buffer is full."""
    start = min(filled, 2 * BLOCK)
    if filled > start:
        cache[:, BLOCK:start] = cache[:, 2 * BLOCK :].clone()
    cache[:, start : start + BLOCK] = x * 2
    keys = cache[:, : start + BLOCK].transpose(1, 2)
    return F.scaled_dot_product_attention(x.transpose(1, 2), keys, keys)


def _rolls(compiler, is_viewed):
    compiled = cp(rolling, compiler=compiler)
    for _ in range(2):
        cache, twin = torch.zeros(1, 3 * BLOCK, 2, 8), torch.zeros(1, 3 * BLOCK, 2, 8)
        view = cache[0] if is_viewed else None
        for filled in range(0, 5 * BLOCK, BLOCK):
            x = torch.randn(1, BLOCK, 2, 8)
            with recording() as record:
                out = compiled(x, cache, filled)
            assert relative_error(cp_compile.full(out), rolling(x, twin, filled)) < 1e-5
            assert record.attention[0].call.group == record.attention[0].call.group.of(group())
            assert torch.equal(view, twin[0]) if is_viewed else torch.equal(cp_compile.full(cache), twin)
        assert is_viewed or cache.local.shape[1] <= 3 * BLOCK // group().size() + 1


@pytest.mark.parametrize(
    ("ranks", "compiler", "is_viewed"), [(2, "eager", False), slow(3, "eager", True), slow(2, "inductor", False)]
)
def test_a_rolling_cache(pool, ranks, compiler, is_viewed):
    pool.run(ranks, _rolls, compiler, is_viewed)


def stores(q, new, places, cache):
    cache[:, :, places] = new
    return F.scaled_dot_product_attention(q, cache, cache, enable_gqa=True)


def _stores():
    compiled, cache = cp(stores), torch.randn(2, 2, 200, 8)
    twin = cache.clone()
    for places in ([0, 1, 2], [70, 0, 199], [-1, 100, 3], [60, 61, 62]):
        args = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8), torch.tensor(places)
        assert relative_error(compiled(*args, cache), stores(*args, twin)) < 1e-5
        assert torch.equal(cache.local, twin[:, :, cache.positions])


def test_tokens_are_stored_by_their_owners(pool):
    pool.run(3, _stores)


def _in_a_buffer():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.randn(1, 2, 200, 8))

        def forward(self, x):
            return stores(x, x, torch.arange(3), self.cache)

    model = Model()
    with pytest.warns(cp_compile.ShardingWarning, match=r"shard\(cache, 2\)"):
        cp(model)(torch.randn(1, 2, 3, 8))
    assert type(model.state_dict()["cache"]) is torch.Tensor


def test_a_buffer_stays_whole_and_says_so(pool):
    pool.run(2, _in_a_buffer)


def grows(q, new, k, v, mask):
    k, v = torch.cat([k, new], 1), torch.cat([v, new.cos()[..., : v.shape[3]]], 1)
    return F.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), mask, enable_gqa=True), k, v


def _mask(kind, length):
    """The first query sees nothing, and the second only keys of the first rank."""
    seen = torch.rand(2, 4, 3, length) > 0.3
    seen[:, :, 0], seen[:, :, 1, 5:] = False, False
    soft = torch.where(seen, torch.randn(seen.shape), torch.finfo(torch.float32).min)
    return {"none": None, "boolean": seen, "soft": soft}[kind]


def _branches(kind, width):
    """Each step goes on from a cache of an earlier step, picked at random. All of them must keep their values."""
    compiled, whole = cp(grows, dynamic=True), [torch.randn(2, 400, 2, size) for size in (8, width)]
    caches = [([cp_compile.shard(x, 1) for x in whole], whole)]
    for _ in range(12):
        ours, theirs = caches[-int(torch.randint(1, min(len(caches), 2) + 1, ()))]
        q, new, mask = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 2, 8), _mask(kind, theirs[0].shape[1] + 2)
        (out, *ours), (expected, *theirs) = compiled(q, new, *ours, mask), grows(q, new, *theirs, mask)
        assert relative_error(out, expected) < 1e-5
        caches.append((ours, theirs))
    for k in caches[5]:
        k[0].mul_(2)
    for ours, theirs in caches:
        assert torch.equal(ours[0].local, theirs[0][:, ours[0].positions])
        assert abs(ours[0].local.shape[1] - theirs[0].shape[1] / group().size()) < 5


@pytest.mark.parametrize(("kind", "width"), [("boolean", 8), slow("none", 8), slow("soft", 8), slow("boolean", 5)])
def test_branches_of_a_growing_cache(pool, kind, width):
    pool.run(3, _branches, kind, width)


def _trains():
    k, v = (torch.randn(2, 100, 2, 8) for _ in range(2))
    q, new = torch.randn(2, 4, 3, 8, requires_grad=True), torch.randn(2, 2, 2, 8, requires_grad=True)
    shards = [cp_compile.shard(x, 1) for x in (k, v)]
    assert_close(results(cp(grows), (q, new, *shards, None)), results(grows, (q, new, k, v, None)))


@pytest.mark.slow
def test_gradients_flow_through_a_step(pool):
    pool.run(2, _trains)


def _awkward_uses():
    scale, places = torch.nn.Parameter(torch.ones(8)), torch.arange(3)

    def program(x, places, cache):
        return stores(x * scale.float(), x, places, cache := cache.to(x)), cache

    compiled, x, cache = cp(program), torch.randn(1, 2, 3, 8), torch.zeros(1, 2, 200, 8)
    with torch.inference_mode():
        assert compiled(x, places, cache)[1] is cache
    with torch.no_grad():
        assert cp_compile.full(cache).any() and cache[0].sum() != 0
        compiled(x, places + 3, cache)
        assert cache.local.shape[2] == 100 and not cache.zero_().local.any()
        with pytest.raises(IndexError):
            compiled(x, places + 198, cache)

        array, kept = np.zeros((1, 2, 200, 8), np.float32), torch.zeros(1, 2, 200, 8)
        view = kept[0] if group().rank() == 0 else None
        with pytest.warns(cp_compile.ShardingWarning, match="shares its memory"):
            for cache in (torch.from_numpy(array), kept):
                compiled(x, places, cache)
        assert type(kept) is torch.Tensor and kept.any() and (array == kept.numpy()).all()
        assert view is None or view.any()


def test_resetting_overflowing_and_sharing_a_cache(pool):
    pool.run(2, _awkward_uses)


def _lookalikes():
    def edits(q, k):
        k[..., :4] = k[..., :4] * 2
        return F.scaled_dot_product_attention(q, k, k)

    def pads(x):
        return torch.cat([x, x[:, :, -1:]], 2)

    def appends(x, new):
        x = torch.cat([x, new], 2)
        return x.transpose(1, 2), x

    q, k = (torch.randn(1, 2, 40, 8) for _ in range(2))
    assert type(cp(edits)(q, k)) is type(k) is torch.Tensor
    assert torch.equal(cp_compile.full(cp(pads)(cp_compile.shard(q, 2))), pads(q))
    view, whole = cp(appends)(cp_compile.shard(q, 2), k[:, :, :1])
    whole.mul_(2)
    assert torch.equal(cp_compile.full(view), 2 * appends(q, k[:, :, :1])[0])


def test_programs_that_only_look_like_a_cache_and_views_of_one(pool):
    pool.run(2, _lookalikes)


def _overwrites():
    def program(q, memory, new):
        k = memory.repeat_interleave(2, 1)
        out = F.scaled_dot_product_attention(q, k, k)
        memory.copy_(new)
        return out

    check(program, torch.randn(1, 4, 40, 8, requires_grad=True), torch.randn(1, 2, 40, 8), torch.randn(1, 2, 40, 8))


def test_keys_that_training_overwrites_after_attention(pool):
    pool.run(2, _overwrites)


def _another_backend():
    whole = [torch.randn(2, 41, 2, 8) for _ in range(2)]
    args = torch.randn(2, 4, 1, 8), torch.randn(2, 1, 2, 8)
    k = cp(grows)(*args, *(cp_compile.shard(x, 1) for x in whole), None)[1]
    assert torch.equal(torch.compile(torch.sin, backend="aot_eager")(k), grows(*args, *whole, None)[1].sin())


def test_another_backend_reads_a_cache(pool):
    pool.run(2, _another_backend)
