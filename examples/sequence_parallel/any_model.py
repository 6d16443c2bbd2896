"""Trains a LoRA adapter on a text file with transformers' Trainer, with each sequence split over the ranks.

torchrun --nproc-per-node 2 examples/sequence_parallel/any_model.py MODEL TEXT_FILE OUTPUT_FOLDER --cp 2
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import megatron
from megatron.parallel import Mesh


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a transformers model's name or folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--sp", type=int, default=1, help="Ulysses ranks")
    parser.add_argument("--cp", type=int, default=1, help="context-parallel ranks")
    parser.add_argument("--seq-length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    mesh = Mesh(sp=args.sp, cp=args.cp)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    model = megatron.init_sequence_parallel(model, mesh)

    ids = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8")).input_ids
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(ids).split(args.seq_length)]
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = megatron.SequenceParallelTrainer(model, settings, train_dataset=rows)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
