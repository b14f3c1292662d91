"""The Hugging Face Trainer with data and context parallelism.

torchrun --standalone --nproc-per-node 4 examples/trainer.py --cp 2
"""

import argparse
import tempfile

import torch
from counting import counting_rows, small_llama
from transformers import Trainer, TrainingArguments

import cp_compile


def make_trainer(folder, length, batch_size):
    texts = counting_rows(15, length)
    data = [{"input_ids": ids, "labels": ids.where(torch.arange(length) > row, -100)} for row, ids in enumerate(texts)]
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    return Trainer(small_llama(), args, train_dataset=data[:12], eval_dataset=data[12:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cp", type=int, default=2)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, length=1024, batch_size=1)
        cp_compile.prepare(trainer, cp=parser.parse_args().cp)  # the one line
        trainer.train()
        trainer.evaluate()
