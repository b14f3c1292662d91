"""The Hugging Face Trainer with data and context parallelism. Copy `use_context_parallelism` into your script.

torchrun --standalone --nproc-per-node 4 examples/trainer.py --cp 2
"""

import argparse
import functools
import tempfile

import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import seed_worker

import cp_compile


def use_context_parallelism(trainer, cp):
    """Each `cp` neighbouring ranks then share their batches, and ``per_device_*_batch_size`` is per group."""
    accelerator, args = trainer.accelerator, trainer.args
    mesh = init_device_mesh(args.device.type, (args.world_size // cp, cp), mesh_dim_names=("dp", "cp"))
    groups, group = mesh["dp"].size(), mesh["dp"].get_local_rank()
    if args.ddp_find_unused_parameters is None:  # the search copies the outputs, which would gather the logits
        accelerator.ddp_handler.find_unused_parameters = False
    trainer.model.compile(backend="cp", options={"mesh": mesh["cp"]})

    def prepare(loader, **_):
        loader.worker_init_fn = functools.partial(seed_worker, num_workers=loader.num_workers, rank=group)
        seeding = {"use_seedable_sampler": True, "data_seed": args.data_seed}
        return prepare_data_loader(
            loader, args.device, groups, group, put_on_device=True, dispatch_batches=False, **seeding
        )

    def gather_once_per_group(tensors, **_):
        state = accelerator.gradient_state
        count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        return recursively_apply(
            lambda x: x.unflatten(0, (groups, cp, -1))[:, 0].flatten(0, 1)[:count], accelerator.gather(tensors)
        )

    class ReduceOnce(TrainerCallback):
        def on_train_begin(self, *_, **__):
            cp_compile.reduce_once(trainer.model_wrapped)

    accelerator.prepare_data_loader = prepare
    accelerator.gather_for_metrics = trainer.gather_function = gather_once_per_group
    trainer.get_total_train_batch_size = lambda _: args.train_batch_size * args.gradient_accumulation_steps * groups
    trainer.add_callback(ReduceOnce())


def make_trainer(folder, length, batch_size):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    texts = (torch.randint(64, (15, 1)) + 7 * torch.arange(length)) % 64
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
    return Trainer(model, args, train_dataset=data[:12], eval_dataset=data[12:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cp", type=int, default=2)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, length=1024, batch_size=1)
        use_context_parallelism(trainer, parser.parse_args().cp)
        trainer.train()
        trainer.evaluate()
