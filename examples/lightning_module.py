"""A Lightning module, trained with each two ranks acting as one device.

torchrun --standalone --nproc-per-node 4 examples/lightning_module.py
"""

import os

import lightning
import torch
from counting import counting_rows, small_llama

import cp_compile


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = small_llama()

    def training_step(self, ids):
        loss = self.llama(input_ids=ids, labels=ids).loss
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


trainer = lightning.Trainer(
    strategy=cp_compile.LightningStrategy(cp=2),  # the one line
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(LanguageModel(), torch.utils.data.DataLoader(counting_rows(16, length=1024), batch_size=2))
