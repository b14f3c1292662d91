"""How long a sequence Llama 3 8B fits on 8 cards of 80 GiB, with FSDP2 and AdamW. It is counted on fake tensors.

python benchmarks/one_node.py
"""

import harness
import torch
import transformers

import cp_compile

GIB, CARDS = 1 << 30, 8


def llama_3_8b():
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "use_cache": False}
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()


def memory(model, length, **options):
    ids = torch.zeros(1, length, dtype=torch.int64)
    return cp_compile.explain(model, input_ids=ids, labels=ids, world_size=CARDS, options=options).memory


def one_node(_, lengths):
    table = harness.Table("one-node", "tokens", "plan", "peak on a card", "on the host, for each rank", "for all 8")
    model = llama_3_8b()
    short = memory(model, 1 << 16)
    budget = 80 * GIB - (short.peak(fsdp=True) - short.activations)
    on_cards, longest = (short.longest_sequence("80GiB", host, fsdp=True) // 1000 * 1000 for host in (0, None))
    for length in (on_cards, *lengths, longest):
        found = memory(model, length, memory_budget=budget)
        counts = found.peak(fsdp=True), found.host, CARDS * found.host
        table.row(f"{length:,}", found.plan, *(f"{count / GIB:,.0f} GiB" for count in counts))
    table.finish(machine=f"Counted with torch {torch.__version__}, under a budget of {budget / GIB:.1f} GiB.")


if __name__ == "__main__":
    harness.main(__doc__, {"one-node": (one_node, [5_100_000])}, distributed=False)
