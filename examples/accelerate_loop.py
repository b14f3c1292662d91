"""A plain accelerate loop in which each two ranks act as one process.

torchrun --standalone --nproc-per-node 4 examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from counting import counting_rows, small_llama

import cp_compile

accelerator = cp_compile.prepare(Accelerator(cpu=not torch.cuda.is_available()), cp=2)  # the one line
model = small_llama()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
loader = torch.utils.data.DataLoader(counting_rows(16, length=1024), batch_size=2)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

for ids in loader:
    loss = model(input_ids=ids, labels=ids).loss
    accelerator.backward(loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {accelerator.reduce(loss.detach(), 'mean'):.3f}")
accelerator.end_training()
