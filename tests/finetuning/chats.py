"""Random conversations in a language of numbered words, whose ids and targets are known without any template."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from megatron.cli import finetune as command
from tests.ranks import on_ranks
from tests.training.runs import _pretrain

WORDS = 101
MARKS = ["<pad>", "<start>", "<end>", "system", "user", "assistant"]
START, END = 1, 2
TEMPLATE = (
    "{% for message in messages %}<start> {{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def save_tokenizer(folder):
    names = [*MARKS, *(f"w{number}" for number in range(len(MARKS), WORDS))]
    backend = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<start>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(
        folder
    )


def turn(role, count, rng):
    return {"role": role, "content": " ".join(f"w{rng.randrange(len(MARKS), WORDS)}" for _ in range(count))}


def conversations(reply_lengths, seed=0):
    """A long reply is given in two turns."""
    rng, records = random.Random(seed), []
    for length in reply_lengths:
        replies = [length] if length < 10 else [length - 4, 4]
        turns = [
            each for count in replies for each in (turn("user", rng.randint(1, 3), rng), turn("assistant", count, rng))
        ]
        records.append({"messages": turns})
    return records


def pairs(reply_lengths, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": [turn("user", rng.randint(1, 3), rng)],
            "chosen": [turn("assistant", length, rng)],
            "rejected": [turn("assistant", rng.randint(1, 6), rng)],
        }
        for length in reply_lengths
    ]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def encode(messages):
    """The ids, and the labels that transformers takes for them, each [1, s]."""
    ids, labels = [], []
    for message in messages:
        body = [*(int(word[1:]) for word in message["content"].split()), END]
        ids += [START, MARKS.index(message["role"]), *body]
        labels += [-100, -100, *(body if message["role"] == "assistant" else [-100] * len(body))]
    return torch.tensor([ids], device="cpu"), torch.tensor([labels], device="cpu")


def summed_loss(logits_of, messages):
    """Of one conversation's targets, and how many those are."""
    ids, labels = encode(messages)
    logits = logits_of(ids)[0, :-1]
    targets = labels[0, 1:].to(logits.device)
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), int((targets != -100).sum())


def sft_loss(logits_of, records):
    sums, counts = zip(*(summed_loss(logits_of, record["messages"]) for record in records), strict=True)
    return sum(sums) / sum(counts)


def margins(logits_of, records):
    """How much likelier each chosen reply is than the rejected one, in nats."""
    sides = [
        [summed_loss(logits_of, each["prompt"] + each[side])[0] for each in records] for side in ("chosen", "rejected")
    ]
    return torch.stack(sides[1]) - torch.stack(sides[0])


def finetune(ranks, *flags):
    return on_ranks(ranks, _finetune, " ".join(map(str, flags)).split())[-1]


def _finetune(argv):
    return _pretrain(argv, command.main)
