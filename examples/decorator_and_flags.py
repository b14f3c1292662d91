"""The decorator and the flags: two layers of one graph with different strategies.

torchrun --standalone --nproc-per-node 2 examples/decorator_and_flags.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import cp_compile


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 3 * 64)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


torch.manual_seed(0)
first, second, x = Attention(), Attention(), torch.randn(1, 1001, 64)
expected = second(first(x))

# On its own, a decorated module compiles itself. Its output stays sharded until something reads it.
cp_compile.context_parallel(first, strategy="all_to_all")
hidden = first(x)
print(f"{hidden} holds tokens {hidden.positions[0]} to {hidden.positions[-1]}: {tuple(hidden.local.shape)}")

# In a compiled model it keeps its setting. The other layer follows the flag, as it would CP_COMPILE_STRATEGY=ring.
model = torch.compile(nn.Sequential(first, second), backend="cp", fullgraph=True)
with cp_compile.config.patch(strategy="ring"):
    output = cp_compile.full(model(x))
    if dist.get_rank() == 0:
        print([call.strategy for call in cp_compile.explain(model, x, world_size=dist.get_world_size()).attention])
torch.testing.assert_close(output, expected)
dist.barrier()
dist.destroy_process_group()
