"""Teaches a chat model to answer briefly: generate, score, update.

usage: torchrun --nproc-per-node 2 examples/rlhf/train.py [--steps 12] [--save FOLDER]

Each rank samples several answers to a question of its own. Those that score above their group's mean are made likelier.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import megatron

QUESTIONS = [
    "What is the capital of France?",
    "What colour is the sky?",
    "How many legs does a spider have?",
    "Who wrote Hamlet?",
    "What do bees make?",
    "Which planet is the largest?",
    "What is ice made of?",
    "Where do penguins live?",
]
ANSWERS, LONGEST = 8, 32


def reward(answered: Tensor) -> Tensor:
    """1 for an answer of no length, and 0 for one that does not end. A reward model would go here."""
    return 1 - answered.sum(1) / LONGEST


def sample(engine: Any, tokenizer: Any, question: str) -> tuple[Tensor, Tensor]:
    """Whole sequences, and for each new token whether it belongs to its answer."""
    chat = [{"role": "system", "content": "Answer."}, {"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(engine.device)
    sequences = engine.generate(**prompt, do_sample=True, top_k=0, num_return_sequences=ANSWERS, max_new_tokens=LONGEST)
    is_end = sequences[:, prompt["input_ids"].size(1) :] == tokenizer.eos_token_id
    return sequences, is_end.cumsum(1) - is_end.long() == 0


def update(engine: Any, sequences: Tensor, answered: Tensor, rewards: Tensor) -> None:
    new = answered.size(1)
    logits = engine(sequences[:, :-1], logits_to_keep=new, use_cache=False).logits
    likelihoods = logits.log_softmax(2).gather(2, sequences[:, -new:, None])[..., 0]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    engine.backward(-(advantages[:, None] * likelihoods * answered).sum() / (ANSWERS * LONGEST))
    engine.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--inference-tp-size", type=int, default=2)
    parser.add_argument("--save", help="a folder for DeepSpeed's checkpoint")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = {
        "train_micro_batch_size_per_gpu": ANSWERS,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3},
        "hybrid_engine": {"enabled": True, "inference_tp_size": args.inference_tp_size},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    engine, *_ = megatron.init_hybrid_engine(model=model, optimizer=optimizer, config=config)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)

    for step in range(args.steps):
        sequences, answered = sample(engine, tokenizer, QUESTIONS[(step * ranks + rank) % len(QUESTIONS)])
        rewards = reward(answered)
        update(engine, sequences, answered, rewards)
        dist.all_reduce(mean := rewards.mean() / ranks)
        if rank == 0:
            answer = tokenizer.decode(sequences[0, -answered.size(1) :], skip_special_tokens=True)
            print(f"step {step + 1:2} | reward {mean:.2f} | {answer!r}", flush=True)
    if args.save:
        engine.save_checkpoint(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
