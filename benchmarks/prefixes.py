"""Training steps on batches whose rows share a prompt, and a head whose tokens are mostly ignored.

torchrun --standalone --nproc-per-node 2 benchmarks/prefixes.py
"""

import functools
import itertools
import random
import statistics
import time
from unittest import mock

import harness
import recipes
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from harness import Table, beside_ours, race, seconds

import cp_compile
from cp_compile.ops import chunked
from cp_compile.prefixes.search import Search

FOLDER = str(harness.DOCS.parent / "build" / "trainers")
#: The rows, and the prompt's share of each.
BATCHES = {"8 rollouts": (8, 0.95), "a pair": (2, 0.85)}


def rollouts(rows, share, length, device, seed=0):
    """Ids, and labels that leave out the prompt."""
    generator, prompt = torch.Generator().manual_seed(seed), int(share * length)
    ids = torch.randint(8192, (rows, length), generator=generator)
    ids[:, :prompt] = ids[0, :prompt].clone()
    return ids.to(device), ids.masked_fill(torch.arange(length) < prompt, -100).to(device)


def _step(model, **options):
    compiled = torch.compile(model, backend="cp", dynamic=True, options={"strict": True} | options)
    return lambda ids, labels: recipes.results(model, compiled(input_ids=ids, labels=labels).loss)


def _by_hand(model):
    """The prompt and then the completions in one row, under a tree mask. Each starts with the prompt's last token."""

    @torch.compile(backend="cp", dynamic=True, options={"strict": True})
    def loss(ids, labels, positions, branch):
        index = torch.arange(len(branch), device=branch.device)
        visible = (index <= index[:, None]) & ((branch == 0) | (branch == branch[:, None]))
        hidden = model.model(ids[None], visible[None, None], positions[None]).last_hidden_state
        return F.cross_entropy(model.lm_head(hidden[0]).float(), labels)

    def step(ids, labels):
        (rows, length), shared = ids.shape, int((labels[0] < 0).sum()) - 1
        branches = torch.arange(1, rows + 1, device=ids.device)[:, None].expand_as(ids)
        tensors = ids, F.pad(labels[:, 1:], (0, 1), value=-100), torch.arange(length, device=ids.device).expand_as(ids)
        packed = [torch.cat([x[0, :shared], x[:, shared:].flatten()]) for x in (*tensors, branches)]
        packed[-1][:shared] = 0
        return recipes.results(model, loss(*packed))

    return step


def _agree(results):
    for result in results.values():
        harness.assert_same(result, results["ours"])


def steps(device, lengths):
    model = recipes.llama(device)
    ring = recipes.pytorch(model, compiles=True)
    contenders = {"ours": _step(model), "by hand": _by_hand(model)}
    contenders["ring"] = lambda ids, labels: ring(ids, torch.arange(ids.shape[1], device=device)[None], labels)
    table = Table("prefixes", "batch", "row", "fewer tokens", "fewer saved bytes", "ours", "packed by hand", "ring")
    for name, (rows, share) in BATCHES.items():
        for length in lengths:
            ids, labels = rollouts(rows, share, length, device)
            times = race({name: functools.partial(x, ids, labels) for name, x in contenders.items()}, _agree)
            explain = functools.partial(cp_compile.explain, model, input_ids=ids, labels=labels, world_size=2)
            shared, plain = explain(), explain(options={"share_prefixes": False})
            savings = ids.numel() / shared.prefixes[0].computed, plain.activation_bytes / shared.activation_bytes
            others = (beside_ours(times, name) for name in ("by hand", "ring"))
            table.row(f"{name}, {share:.0%}", length, *(f"{x:.2f}x" for x in savings), seconds(times["ours"]), *others)
    table.finish()


class _Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def _trainer(name, length):
    """TRL's defaults, but for float32 and the sizes."""
    import datasets
    import trl

    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(8192)}, "w0"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="w0", eos_token="w1")
    model = recipes.llama(torch.device("cpu"))
    model.config.use_cache = model.generation_config.use_cache = name == "GRPO"
    model.save_pretrained(FOLDER)  # rank 0 writes it
    dist.barrier()
    rows, share = BATCHES["a pair" if name == "DPO" else "8 rollouts"]
    draw, prompt = random.Random(0), int(share * length)
    sizes = {"prompt": prompt} | dict.fromkeys(("chosen", "rejected") if name == "DPO" else (), length - prompt - 1)
    texts = [
        {key: "".join(f" w{draw.randrange(2, 8192)}" for _ in range(n)) for key, n in sizes.items()} for _ in range(8)
    ]
    common = {"train_dataset": datasets.Dataset.from_list(texts), "processing_class": tokenizer}
    arguments = {"max_steps": 6, "use_cpu": not torch.cuda.is_available(), "bf16": False, "save_strategy": "no"}
    if name == "DPO":
        config = trl.DPOConfig(FOLDER, per_device_train_batch_size=1, max_length=None, **arguments)
        return trl.DPOTrainer(FOLDER, args=config, **common)
    arguments |= {
        "per_device_train_batch_size": rows,
        "num_generations": rows,
        "max_completion_length": length - prompt,
    }
    return trl.GRPOTrainer(FOLDER, _reward, trl.GRPOConfig(FOLDER, **arguments), **common)


def _reward(completions, **_):
    return [float(text.count("1")) for text in completions]


def trainers(device, lengths):
    """The median of the last three of six steps. GRPO's include generating the completions."""
    table = Table("prefixes-trl", "trainer", "row", "a step", "with `share_prefixes=False`")
    for name, length in itertools.product(("DPO", "GRPO"), lengths):
        times = {}
        for contender, shares in (("ours", True), ("plain", False)):
            trainer = cp_compile.prepare(_trainer(name, length), share_prefixes=shares)
            trainer.add_callback(clock := _Clock())
            trainer.train()
            times[contender] = statistics.median(b - a for a, b in itertools.pairwise(clock.times[-4:]))
        table.row(name, length, seconds(times["ours"]), beside_ours(times, "plain"))
    table.finish()


def unshared(device, lengths):
    """The search is timed alone, since it is far below a step's noise."""
    model, table = recipes.llama(device), Table("unshared", "8 rows of", "step", "search for prefixes")
    step, searches = _step(model), []
    run = Search.run

    def timed(*args):
        begin = time.perf_counter()
        try:
            return run(*args)
        finally:
            searches.append(time.perf_counter() - begin)

    for length in lengths:
        searches.clear()
        with mock.patch.object(Search, "run", timed):
            whole = race({"ours": functools.partial(step, *rollouts(8, 0, length, device))}, _agree)["ours"]
        search = statistics.median(searches)
        table.row(length, seconds(whole), f"{seconds(search)}, {search / whole:.2%}")
    table.finish()


def head(device, lengths):
    """A head of 128K with the last quarter of a row labelled, beside the same one with no token skipped."""
    torch.manual_seed(0)
    linear, table = torch.nn.Linear(256, 1 << 17, bias=False, device=device), Table("head", "tokens", "skipping", "not")

    @torch.compile(backend="cp", dynamic=True)
    def loss(x, labels):
        return F.cross_entropy(linear(x), labels)

    def step(x, labels):
        return recipes.results(linear, loss(cp_compile.shard(x, 0), labels))

    for length in lengths:
        x, labels = torch.randn(length, 256, device=device), torch.randint(1 << 17, (length,), device=device)
        labels[: 3 * length // 4] = -100
        calls = {"ours": functools.partial(step, x.requires_grad_(), labels)}
        calls["all"] = mock.patch.object(
            chunked, "_is_needed", lambda rows, _: rows[0].new_ones(len(rows[0]), dtype=bool)
        )(calls["ours"])
        times = race(calls, _agree)
        table.row(
            length, f"{seconds(times['ours'])}, {times['ours'] / times['all']:.2f} of that", seconds(times["all"])
        )
    table.finish()


if __name__ == "__main__":
    tables = {"steps": (steps, [2048, 6144]), "unshared": (unshared, [128, 2048]), "head": (head, [8192])}
    harness.main(__doc__, tables | {"trainers": (trainers, [2048])})
