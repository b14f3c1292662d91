"""A training step's peak memory: predicted and measured, under a budget, and beside PyTorch's ring.

torchrun --standalone --nproc-per-node 2 benchmarks/memory.py
"""

import functools

import harness
import recipes
import torch
import torch.distributed as dist
import transformers
from harness import Table, beside_ours, race, seconds

import cp_compile

MIB = 1 << 20
VOCABULARY, HIDDEN = 8192, 256
#: Llama 3 8B at a sixteenth of its width.
LLAMA = {"intermediate_size": 896, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPES = {
    "Llama": LLAMA | {"num_hidden_layers": 4},
    "GPTNeoX": {"intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 3},
    "Mixtral": LLAMA | {"intermediate_size": 384, "num_local_experts": 4, "num_hidden_layers": 2},
}


def model_of(family, device, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "use_cache": False} | SHAPES[family] | changes
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**sizes))
    return model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def memory_of(model, inputs, **options):
    ids, positions = inputs
    arguments = {"input_ids": ids, "labels": ids, "position_ids": positions}
    return cp_compile.explain(model, **arguments, world_size=dist.get_world_size(), options=options).memory


def tiling_budget(model, inputs):
    """One under which the plan tiles, and offloads nothing."""
    return memory_of(model, inputs).least_budget(host=0)


def holding_outputs(model, **options):
    """A step that keeps the model's outputs during the backward pass, as a prediction has to assume."""
    compiled = torch.compile(model, backend="cp", options={"strict": True} | options)

    def step(ids, positions):
        outputs = compiled(input_ids=ids, labels=ids, position_ids=positions)
        return recipes.results(model, outputs.loss)

    return step


def measured(step, inputs, device):
    """The first call compiles."""
    harness.return_freed_memory()
    step(*inputs)
    return harness.peak_bytes(functools.partial(step, *inputs), device)


def weight_bytes(model):
    return sum(x.nbytes for x in model.parameters())


def mib(count):
    return f"{count / MIB:.0f} MiB"


def peaks(device, lengths):
    """With no budget, and with the least. A run is within its budget if it is once the gradients are left out."""
    table = Table("peaks", "model", "tokens", "budget", "plan", "predicted", "measured", "error")
    for family in SHAPES:
        model = model_of(family, device)
        for length in lengths:
            inputs, results = recipes.batch(length, device, rows=3), []
            for budget in (None, memory_of(model, inputs).least_budget()):
                torch.compiler.reset()
                report = memory_of(model, inputs, memory_budget=budget)
                predicted = report.peak(optimizer_states=0) - weight_bytes(model)
                result, peak = measured(holding_outputs(model, memory_budget=budget), inputs, device)
                results.append(result)
                assert budget is None or peak - (predicted - report.activations) <= budget
                cells = mib(predicted), mib(peak), f"{predicted / peak - 1:+.0%}"
                table.row(family, f"3 x {length}", mib(budget) if budget else "-", report.plan, *cells)
            harness.assert_same(*results)
    table.finish()


def _tiled_and_checkpointed(device, length, rows=1):
    """The Llama's step under the tiled plan, and under transformers' gradient checkpointing with no budget."""
    torch.compiler.reset()
    model, checkpointed = (model_of("Llama", device).train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable()
    inputs = recipes.batch(length, device, rows=rows)
    steps = {"ours": recipes.ours(model, memory_budget=tiling_budget(model, inputs))}
    return model, inputs, steps | {"checkpointed": recipes.ours(checkpointed)}


def tiling(device, lengths):
    """Run it in a process of its own: `measured` makes allocation slow."""
    table = Table("tiling", "tokens", "tiled", "checkpointed")
    for length in lengths:
        _, inputs, steps = _tiled_and_checkpointed(device, length)
        calls = {name: functools.partial(step, *inputs) for name, step in steps.items()}
        times = race(calls, lambda found: harness.assert_same(*found.values()))
        table.row(length, seconds(times["ours"]), beside_ours(times, "checkpointed"))
    table.finish()


def working_set(device, lengths):
    table = Table("working-set", "tokens", "tiled", "checkpointed")
    for length in lengths:
        model, inputs, steps = _tiled_and_checkpointed(device, length, rows=8)
        vector, saved = (
            8 * length // dist.get_world_size() * model.model.norm.weight.nbytes,
            2 * len(model.model.layers),
        )
        found = [measured(step, inputs, device)[1] for step in steps.values()]
        table.row(f"8 x {length}", *(f"{peak / vector - saved:.1f}" for peak in found))
    table.finish()


def longest(device, lengths):
    """The peer's peak at a length is the cap. We run the longest sequence that ``explain`` says fits it."""
    table = Table("longest", "layers", "cap", "PyTorch's ring", "ours", "our peak", "gain")
    for layers, length in zip((2, 4, 12), lengths):
        torch.compiler.reset()
        model, inputs = model_of("Llama", device, num_hidden_layers=layers), recipes.batch(length, device)
        theirs, cap = measured(recipes.pytorch(model, compiles=True, checkpoints=True), inputs, device)
        device_bytes = cap + weight_bytes(model)
        ours = memory_of(model, inputs).longest_sequence(device_bytes, host=0, optimizer_states=0)
        longer = recipes.batch(ours, device)
        step = recipes.ours(model, memory_budget=tiling_budget(model, longer))
        _, peak = measured(step, longer, device)
        harness.assert_same(recipes.whole_batch(model)(*inputs), theirs)
        assert peak <= cap
        table.row(layers, mib(cap), length, ours, mib(peak), f"{ours / length:.2f}x")
    table.finish()


if __name__ == "__main__":
    harness.main(
        __doc__,
        {
            "tiling": (tiling, [4096, 32768]),
            "working-set": (working_set, [4096]),
            "peaks": (peaks, [800, 8000]),
            "longest": (longest, [12288, 12288, 8192]),
        },
    )
