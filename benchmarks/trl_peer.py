"""TRL's `SFTTrainer` in fp32, on given steps of tokenized conversations."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from megatron.training.memory import keep_freed_memory

Example = dict[str, list[int]]  # "input_ids", and "labels" with -100 for what is no target

# A way to run the peer is a micro-batch size and any of these, joined by "+", as in "2+padding-free+compiled".
OPTIONS = {
    "padding-free": "a micro-batch is one row; SDPA gets a dense mask that keeps its conversations apart",
    "checkpointing": "TRL's default, which computes each layer again in the backward pass",
    "compiled": "each layer under torch.compile, for any length",
    "compiled-whole": "the trainer's own torch_compile",
    "kept-memory": "Lockstep's setting of the C allocator",
    "whole-logits": "transformers' loss in place of TRL's chunked one, which no setting of TRL's gives",
}


class WholeLogitsTrainer(trl.SFTTrainer):
    compute_loss = transformers.Trainer.compute_loss


class AfterStep(transformers.TrainerCallback):
    def __init__(self, call: Callable[[float, float], None]) -> None:
        self.call = call

    def on_log(self, *arguments: Any, logs: dict[str, float], **others: Any) -> None:
        if "loss" in logs:
            self.call(logs["loss"], logs["grad_norm"])


def train(
    way: str,
    folder: str,
    steps: Sequence[Sequence[Example]],
    lora_rank: int,
    after_step: Callable[[float, float], None],
) -> None:
    """`after_step` gets each step's loss and gradient norm."""
    size, *options = way.split("+")
    micro_batch, batch = int(size), len(steps[0])
    if batch % micro_batch or not set(options) <= set(OPTIONS):
        raise ValueError(f"a way is a size that divides {batch}, and any of {', '.join(OPTIONS)}; not {way}")
    if "kept-memory" in options:
        keep_freed_memory()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # a file's weights may be mapped misaligned, which slows products
    if "compiled" in options:
        for module in (*model.base_model.layers, model.base_model.norm):
            module.forward = torch.compile(module.forward, dynamic=True)
    # In order of length within each step, so that padded micro-batches waste the least.
    examples = [example for step in steps for example in sorted(step, key=lambda each: len(each["input_ids"]))]
    with tempfile.TemporaryDirectory() as output:
        config = trl.SFTConfig(
            output_dir=output,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=batch // micro_batch,
            max_steps=len(steps),
            train_sampling_strategy="sequential",
            max_length=None,
            padding_free="padding-free" in options,
            activation_checkpointing="checkpointing" in options,
            torch_compile="compiled-whole" in options,
            optim="adamw_torch_fused",
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = (WholeLogitsTrainer if "whole-logits" in options else trl.SFTTrainer)(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(examples),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
            peft_config=peft.LoraConfig(r=lora_rank, target_modules="all-linear") if lora_rank else None,
            callbacks=[AfterStep(after_step)],
        )
        trainer.train()
