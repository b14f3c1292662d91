"""Fine-tunes a pretrained model with TRL, all ranks sharing each sequence, and says how much was sharded.

torchrun --standalone --nproc-per-node 2 examples/trl_sft.py
"""

import argparse
import pydoc_data.topics
import tempfile

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import cp_compile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--length", type=int, default=256)
args = parser.parse_args()

# Python's own manual, which every installation has.
topics = [{"text": text} for text in pydoc_data.topics.topics.values() if len(text) > 500]
with tempfile.TemporaryDirectory() as folder:
    config = SFTConfig(
        folder,
        max_steps=args.steps,
        max_length=args.length,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    )
    trainer = SFTTrainer(args.model, config, train_dataset=Dataset.from_list(topics))
    cp_compile.prepare(trainer)  # the one line
    with cp_compile.measure() as measurement:
        trainer.train()
    trainer.accelerator.print(measurement)
