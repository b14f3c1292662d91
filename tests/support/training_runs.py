"""Whole runs of other libraries' trainers, with their defaults, on text of varying length.

Each function takes a folder and `cp`, which is None for the run without us. It returns the weights and what was logged.
"""

import contextlib
import functools
import random
from typing import NamedTuple
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
import transformers
from models import causal_lm
from torch._dynamo.utils import counters

import cp_compile
from cp_compile.comm import collectives

WORDS = ["<pad>", "<eos>", *(f"w{i}" for i in range(94))]
STEPS = 12
ARGUMENTS = {"max_steps": STEPS, "logging_steps": 1, "use_cpu": True, "disable_tqdm": True, "bf16": False}
#: Adam would blow up the rounding in a gradient near zero.
ARGUMENTS |= {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}


def tokenizer():
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>")


def texts(rows, **lengths):
    """A dataset with a column for each range of lengths."""
    import datasets

    rng = random.Random(rows)

    def text(bounds):
        return " " + " ".join(rng.choices(WORDS[2:], k=rng.randint(*bounds)))

    return datasets.Dataset.from_list([{name: text(x) for name, x in lengths.items()} for _ in range(rows)])


def saved_model(folder, kind="ForCausalLM", **changes):
    """A path, from which TRL also loads its reference model."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": len(WORDS),
        "num_hidden_layers": 1,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": None,
    }
    model = getattr(transformers, f"Llama{kind}")(causal_lm(**sizes | changes).config)
    dist.barrier()  # an earlier copy may still be being read
    model.save_pretrained(path := folder / "model")
    dist.barrier()
    return str(path)


def run(trainer, cp, evaluates=True, **options):
    watch = Watch()
    trainer.add_callback(watch)
    if cp:
        cp_compile.prepare(trainer, cp, **options)
    trainer.train()
    if evaluates:
        trainer.evaluate()
    logged = {
        f"{name} {number}": x
        for number, entry in enumerate(trainer.state.log_history)
        for name, x in entry.items()
        if not any(word in name for word in ("time", "second", "mfu"))
    }
    return Run(weights_of(trainer.model), logged, *watch.found())


def weights_of(model):
    tensors = {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in model.state_dict().items()}
    return {name: x.tolist() for name, x in tensors.items()}


class Run(NamedTuple):
    weights: dict
    logged: dict
    measurement: object  # of the steps after the tenth
    late_compiles: int
    gathered_shapes: list


class Watch(transformers.TrainerCallback):
    """Measures the steps after the tenth, and counts their compiles."""

    measurement, late_compiles, gathered_shapes = None, 0, ()

    def step_begins(self, number):
        if number == 10:
            self._graphs, self._stack = counters["stats"]["unique_graphs"], contextlib.ExitStack()
            self.measurement = self._stack.enter_context(cp_compile.measure())
            self._gather = self._stack.enter_context(mock.patch.object(collectives, "gather", wraps=collectives.gather))

    def training_ends(self):
        if self.measurement:
            self._stack.close()
            self.late_compiles = counters["stats"]["unique_graphs"] - self._graphs
            self.gathered_shapes = [tuple(call.args[1].shape) for call in self._gather.call_args_list]

    def found(self):
        return self.measurement, self.late_compiles, self.gathered_shapes

    def on_step_begin(self, args, state, control, **_):
        self.step_begins(state.global_step)

    def on_train_end(self, *_, **__):
        self.training_ends()


def sft(folder, cp, lora=False, options=None, **arguments):
    import peft
    import trl

    trainer = trl.SFTTrainer(
        saved_model(folder),
        trl.SFTConfig(folder / "out", **ARGUMENTS | {"gradient_accumulation_steps": 2} | arguments),
        train_dataset=texts(64, text=(40, 90)),
        eval_dataset=texts(7, text=(40, 90)),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
    )
    return run(trainer, cp, **options or {})


def dpo(folder, cp):
    import trl

    columns = {"prompt": (60, 90), "chosen": (10, 40), "rejected": (10, 40)}
    trainer = trl.DPOTrainer(
        saved_model(folder),
        args=trl.DPOConfig(folder / "out", **ARGUMENTS),
        train_dataset=texts(64, **columns),
        eval_dataset=texts(7, **columns),
        processing_class=tokenizer(),
    )
    return run(trainer, cp)


def reward_modelling(folder, cp):
    import trl

    columns = {"chosen": (40, 90), "rejected": (40, 90)}
    trainer = trl.RewardTrainer(
        saved_model(folder, "ForSequenceClassification", num_labels=1),
        trl.RewardConfig(folder / "out", **ARGUMENTS),
        train_dataset=texts(64, **columns),
        eval_dataset=texts(7, **columns),
        processing_class=tokenizer(),
    )
    return run(trainer, cp)


def grpo(folder, cp):
    import trl

    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    trainer = trl.GRPOTrainer(
        saved_model(folder),
        reward,
        trl.GRPOConfig(folder / "out", **ARGUMENTS | sizes),
        train_dataset=texts(32, prompt=(60, 90)),
        processing_class=tokenizer(),
    )
    return run(trainer, cp, evaluates=False)


def _loader(rows):
    collate, encode = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False), tokenizer()
    data = [encode(row["text"]) for row in texts(rows, text=(40, 90))]
    return torch.utils.data.DataLoader(data, batch_size=2, shuffle=rows > 10, collate_fn=lambda x: dict(collate(x)))


def trainer(folder, cp, resumes=False, **arguments):
    """transformers' own, with predictions. If it `resumes`, it goes on from a checkpoint half way."""

    def metrics(found):
        return {"rows": len(found.predictions), "logits": float(found.predictions[:, :40].std())}

    def make():
        return transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(saved_model(folder, use_cache=False)),
            transformers.TrainingArguments(folder / "out", save_steps=STEPS // 2, **ARGUMENTS | arguments),
            train_dataset=_loader(64).dataset,
            eval_dataset=_loader(7).dataset,
            data_collator=_loader(7).collate_fn,
            compute_metrics=metrics,
        )

    found = make()
    if resumes and cp:
        cp_compile.prepare(make(), cp).train()
        found.train = functools.partial(
            found.train, resume_from_checkpoint=str(folder / f"out/checkpoint-{STEPS // 2}")
        )
    return run(found, cp)


def accelerate_loop(folder, cp):
    import accelerate

    accelerator, watch, logged = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Watch(), {}
    if cp:
        cp_compile.prepare(accelerator, cp)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(folder)).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler, training, evaluation = accelerator.prepare(
        model, optimizer, scheduler, _loader(64), _loader(7)
    )
    for number, batch in zip(range(STEPS), training):
        watch.step_begins(number)
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        logged[f"loss {number}"] = accelerator.reduce(loss.detach(), "mean").item()
        logged[f"tokens {number}"] = accelerator.reduce(batch["attention_mask"].sum()).item()
        logged[f"rate {number}"] = scheduler.get_last_lr()[0]
    watch.training_ends()
    if accelerator.is_main_process:
        accelerator.set_trigger()
    logged["trigger"] = accelerator.check_trigger()
    with torch.no_grad():
        firsts = [accelerator.gather_for_metrics(model(**batch).logits[:, 0, 0]) for batch in evaluation]
    logged |= {f"logit {i}": x for i, x in enumerate(torch.cat(firsts).tolist())}
    return Run(weights_of(accelerator.unwrap_model(model)), logged, *watch.found())


def lightning_module(folder, cp):
    import lightning

    watch, logged = Watch(), {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(folder)).train()

        def training_step(self, batch, number):
            loss = self.model(**batch).loss
            self.log("loss", loss, sync_dist=True)
            self.log("tokens", batch["attention_mask"].sum().float(), sync_dist=True, reduce_fx="sum")
            return loss

        def validation_step(self, batch, number):
            logits = self.model(batch["input_ids"]).logits[:, :-1]
            self.log("accuracy", (logits.argmax(-1) == batch["labels"][:, 1:]).float().mean(), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.LinearLR(
                optimizer, total_iters=self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def on_train_batch_start(self, batch, number):
            watch.step_begins(number)

        def on_train_batch_end(self, outputs, batch, number):
            logged.update({f"{name} {number}": float(x) for name, x in self.trainer.callback_metrics.items()})
            logged[f"rate {number}"] = self.lr_schedulers().get_last_lr()[0]
            if number == STEPS - 1:
                watch.training_ends()

    strategy = cp_compile.LightningStrategy(cp) if cp else "ddp"
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    trainer = lightning.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, max_steps=STEPS, **quiet
    )
    trainer.fit(module := Module(), _loader(64))
    logged["vote"] = trainer.strategy.reduce_boolean_decision(True)
    (metrics,) = trainer.validate(module, _loader(7), verbose=False)
    return Run(weights_of(module), logged | metrics, *watch.found())
