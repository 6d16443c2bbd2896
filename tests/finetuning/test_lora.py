"""A LoRA run of `finetune`, from its first step to the models that are made from it."""

import math

import peft
import pytest
import transformers

from tests.checkpointing.sources import IDS, convert, load_hf
from tests.finetuning import chats
from tests.finetuning.chats import finetune
from tests.models import assert_matches
from tests.training.runs import layout

REPLIES = [1, 30, 3, 17, 2, 12, 8, 5, 4, 6, 9]


@pytest.fixture
def data(tmp_path):
    return chats.write(tmp_path / "chats.jsonl", chats.conversations(REPLIES))


def test_a_run_resumes_in_another_layout_and_peft_and_transformers_load_its_exports(chat_model, data, tmp_path):
    flags, run = f"--data-path {data} --lora-rank 4 --epochs 2 --lr 0.02 --adam-eps 1e-3", tmp_path / "run"
    saving = f"--save {run} --save-interval 1 --keep-checkpoints 1 --async-save"
    whole = finetune(1, f"--load {chat_model}", flags)
    first = finetune(2, f"--load {chat_model} --exit-interval 1", flags, saving, layout(sp=2, zero=2))
    rest = finetune(2, f"--load {run}", flags, saving, layout(tp=2))
    assert [step.loss for step in first.steps + rest.steps] == pytest.approx(whole.column("loss").tolist(), rel=1e-5)

    adapter, merged = convert(run, tmp_path / "adapter", "peft"), convert(run, tmp_path / "merged", "hf")
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)(IDS).logits
    assert (expected - load_hf(chat_model)(IDS).logits).abs().max() > 0.05
    assert_matches(load_hf(merged)(IDS).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained(adapter).chat_template == chats.TEMPLATE


def test_dpo_takes_no_dropout_from_the_adapter_that_it_starts_from_but_resumes_with_its_own(chat_model, data, tmp_path):
    finetune(
        1, f"--load {chat_model} --data-path {data} --lora-rank 4 --lora-dropout 0.3 --lr 0.02 --save {tmp_path}/a"
    )
    flags = f"--data-path {chats.write(tmp_path / 'pairs.jsonl', chats.pairs(REPLIES))} --objective dpo"
    assert finetune(1, f"--load {tmp_path}/a", flags).steps[0].loss == pytest.approx(math.log(2), abs=1e-5)

    typed = finetune(1, f"--load {tmp_path}/a --lora-dropout 0.2 --save {tmp_path}/b --save-interval 1", flags)
    assert typed.steps[0].loss != pytest.approx(math.log(2), abs=1e-3)
    assert finetune(1, f"--load {tmp_path}/b --load-tag iter_0000001", flags).steps[0].loss == typed.steps[1].loss
