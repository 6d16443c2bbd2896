"""`finetune` against a plain transformers loop that takes one conversation at a time."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.finetuning import chats
from tests.finetuning.chats import finetune
from tests.models import assert_matches
from tests.training.runs import FPDT, layout, short

REPLIES = [1, 60, 3, 17, 2, 33, 8, 5]
# Every step takes all the records, so their order does not matter.
STEPS = "--global-batch-size 8 --train-iters 3 --lr 0.01 --lr-decay-style constant --adam-eps 1e-3 --weight-decay 0"


def plain_loop(folder, loss_of):
    """`loss_of` gets a function from ids to logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0)
    losses, norms = [], []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss_of(lambda ids: model(ids).logits))
        losses[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    return torch.stack(losses), torch.stack(norms)


def assert_follows(result, expected):
    assert_matches(result.column("loss"), expected[0], name="the loss")
    assert_matches(result.column("grad_norm"), expected[1], name="the gradient norm")


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--seq-length 128 --micro-batch-size 2"),  # one micro-batch
        (1, "--seq-length 128"),
        (1, "--seq-length 78"),
        (2, "--seq-length 78"),
        (2, f"--seq-length 128 {layout(sp=2, zero=2)}"),
        (3, f"--seq-length 78 {layout(zero=3)}"),
        (3, f"--seq-length 78 {layout(zero=3)} {FPDT}"),  # rows of different numbers of chunks
    ],
    ids=short,
)
def test_every_target_weighs_the_same_however_the_conversations_are_packed(ranks, flags, chat_model, tmp_path):
    records = chats.conversations(REPLIES)
    data = chats.write(tmp_path / "chats.jsonl", records)
    result = finetune(ranks, f"--load {chat_model} --data-path {data}", STEPS, flags)
    assert_follows(result, plain_loop(chat_model, lambda logits_of: chats.sft_loss(logits_of, records)))
    tokens = sum(chats.encode(record["messages"])[0].numel() for record in records)
    assert result.column("consumed_tokens").tolist() == [tokens, 2 * tokens, 3 * tokens]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_rank_without_a_conversation_keeps_in_step(objective, chat_model, tmp_path):
    records = {"sft": chats.conversations, "dpo": chats.pairs}[objective]([7])
    data = chats.write(tmp_path / "chats.jsonl", records)
    flags = f"--load {chat_model} --data-path {data} --objective {objective}", STEPS, "--global-batch-size 1"
    alone = finetune(1, *flags)
    assert_follows(finetune(2, *flags, layout(zero=3)), (alone.column("loss"), alone.column("grad_norm")))


@pytest.mark.parametrize("zero", [2, 3])
def test_fpdt_keeps_a_long_row_a_short_one_and_an_empty_one_in_step(zero, chat_model, tmp_path):
    data = chats.write(tmp_path / "pairs.jsonl", chats.pairs([30, 1]))
    flags = f"--load {chat_model} --data-path {data} --objective dpo", STEPS, "--global-batch-size 2 --train-iters 2"
    alone = finetune(1, *flags)
    assert_follows(finetune(3, *flags, layout(zero=zero), FPDT), (alone.column("loss"), alone.column("grad_norm")))


@pytest.mark.parametrize(("ranks", "flags"), [(1, "--seq-length 70"), (2, layout(sp=2, zero=2))], ids=short)
def test_dpo_follows_its_formula_and_logs_the_margin_and_the_accuracy(ranks, flags, chat_model, tmp_path):
    records = chats.pairs(REPLIES)
    data = chats.write(tmp_path / "pairs.jsonl", records)
    reference, rewards = [], []

    def loss_of(logits_of):
        margins = chats.margins(logits_of, records)
        reference.append(margins.detach())
        rewards.append(0.02 * (margins - reference[0]))
        return -F.logsigmoid(rewards[-1]).mean()

    expected = plain_loop(chat_model, loss_of)
    result = finetune(ranks, f"--load {chat_model} --data-path {data} --objective dpo --dpo-beta 0.02", STEPS, flags)
    assert_follows(result, expected)
    logged = [[step.statistics[name] for step in result.steps] for name in ("reward margin", "reward accuracy")]
    assert_matches(torch.tensor(logged[0]), torch.stack(rewards).mean(1))
    assert logged[1] == pytest.approx((torch.stack(rewards) > 0).double().mean(1).tolist())
    assert re.search(r"lm loss: 6.93147\dE-01 \| reward margin: 0.0+E\+00 \| reward accuracy: 0.0+E\+00", result.output)


def test_the_validation_loss_is_over_every_held_out_target_once(chat_model, tmp_path):
    held_out = chats.conversations([4, 21, 2, 9, 13], seed=1)
    valid = chats.write(tmp_path / "valid.jsonl", held_out)
    result = finetune(2, f"--load {chat_model} --valid-data-path {valid} --skip-train --global-batch-size 2")
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model, dtype=torch.float64)
    assert_matches(result.validation, chats.sft_loss(lambda ids: model(ids).logits, held_out)[None])
    assert "on 5-sample draw" in result.output
