"""The plan for packed documents on 8 ranks, with no GPU and no weights.

python examples/explain.py tiles.png
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import cp_compile

with torch.device("meta"):
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_key_value_heads=8, use_cache=False)).bfloat16()
positions = torch.cat([torch.arange(length) for length in (9000, 3000, 26000, 2000, 14000, 11536)])[None]
ids = torch.zeros_like(positions)

report = cp_compile.explain(
    model, input_ids=ids, position_ids=positions, labels=ids, world_size=8, options={"strategy": "ring"}
)
print(report)
report.plot().savefig(sys.argv[1] if len(sys.argv) > 1 else "tiles.png", dpi=110)
