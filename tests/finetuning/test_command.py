"""The defaults of `finetune`, its epochs, when it resumes, and what it refuses."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers

from megatron.cli import convert, verify
from megatron.cli import finetune as command
from megatron.errors import UsageError
from tests.finetuning import chats
from tests.finetuning.chats import finetune
from tests.ranks import on_ranks
from tests.training.runs import assert_same_tensors, latest, layout

REPLIES = [1, 30, 3, 17, 2, 12, 8, 5, 4, 6, 9]


@pytest.fixture
def data(tmp_path):
    return chats.write(tmp_path / "chats.jsonl", chats.conversations(REPLIES))


@pytest.fixture
def pairs(tmp_path):
    return chats.write(tmp_path / "pairs.jsonl", chats.pairs(REPLIES))


def test_a_model_and_data_alone_give_one_epoch_of_every_conversation(chat_model, data):
    result = finetune(1, f"--load {chat_model} --data-path {data}")
    assert result.column("batch_size").tolist() == [8, 3]
    records = chats.conversations(REPLIES)
    assert result.steps[-1].consumed_tokens == sum(chats.encode(record["messages"])[0].numel() for record in records)
    assert result.output.count("lm loss") == 2
    assert "without --save" in result.output


def test_training_lowers_the_loss_and_the_export_carries_the_template(chat_model, data, tmp_path):
    result = finetune(1, f"--load {chat_model} --data-path {data} --epochs 4.5 --lr 0.01 --save {tmp_path}/run")
    assert result.steps[-1].consumed_samples == 50
    convert.main(f"--input {tmp_path}/run --output {tmp_path}/hf --to hf".split())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == chats.TEMPLATE
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (chat_model, tmp_path / "hf"))
    with torch.no_grad():
        losses = [
            chats.sft_loss(lambda ids, m=model: m(ids).logits, chats.conversations(REPLIES))
            for model in (before, after)
        ]
    assert losses[1] < 0.7 * losses[0]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_resuming_is_exact_to_the_bit_with_dropout(objective, chat_model, data, pairs, tmp_path):
    flags = f"--data-path {data if objective == 'sft' else pairs} --objective {objective} --split 9,2 --epochs 2"
    flags += " --global-batch-size 5 --lr 1e-3 --hidden-dropout 0.1"
    whole = finetune(1, f"--load {chat_model} --save {tmp_path}/whole", flags)
    first = finetune(1, f"--load {chat_model} --save {tmp_path}/parts --exit-interval 1", flags)
    rest = finetune(1, f"--load {tmp_path}/parts --save {tmp_path}/parts", flags)
    assert [step.loss for step in first.steps + rest.steps] == [step.loss for step in whole.steps]
    assert [step.batch_size for step in whole.steps] == [5, 5, 5, 3]
    assert rest.output.splitlines()[-1] == whole.output.splitlines()[-1]
    assert "validation loss" in rest.output
    assert "warning" not in rest.output
    assert_same_tensors(tmp_path / "parts", tmp_path / "whole")


def test_a_run_resumes_only_with_its_own_objective_and_data(chat_model, data, pairs, tmp_path):
    run, other = tmp_path / "run", chats.write(tmp_path / "other.jsonl", chats.conversations(REPLIES, seed=1))
    finetune(1, f"--load {chat_model} --data-path {data} --save {run} --exit-interval 1")
    for flags, first_iteration in (
        (f"--data-path {data}", 2),
        (f"--data-path {data} --finetune", 1),
        (f"--data-path {other}", 1),
        (f"--data-path {pairs} --objective dpo", 1),
    ):
        assert finetune(1, f"--load {run}", flags).steps[0].iteration == first_iteration, flags
    with pytest.raises(UsageError, match="is a run with --objective sft"):
        command.main(f"--load {run} --save {run} --data-path {pairs} --objective dpo".split())
    assert (
        "the order of the samples may have changed"
        in finetune(1, f"--load {run} --save {run} --data-path {other}").output
    )


def test_a_resumed_run_keeps_the_flags_that_were_left_out(chat_model, pairs, tmp_path):
    data = f"--data-path {pairs} --objective dpo"
    flags = "--epochs 2 --lr 1e-3 --global-batch-size 9 --dpo-beta 0.5 --hidden-dropout 0.1"
    whole = finetune(1, f"--load {chat_model}", data, flags)
    finetune(1, f"--load {chat_model} --save {tmp_path}/run --exit-interval 1", data, flags)
    rest = finetune(1, f"--load {tmp_path}/run", data)
    assert [step.loss for step in rest.steps] == [step.loss for step in whole.steps[1:]]


def test_a_finished_run_says_so_and_can_be_given_whole_epochs_more(chat_model, data, tmp_path):
    run, other = tmp_path / "run", chats.write(tmp_path / "other.jsonl", chats.conversations(REPLIES, seed=1))
    finetune(1, f"--load {chat_model} --data-path {data} --save {run}")
    for flags, message in (
        (f"--data-path {data} --save {tmp_path}/more", "has reached its end"),
        (f"--data-path {other} --save {run}", "has reached its end"),
        (f"--data-path {data} --save {run} --finetune", "--save it to another folder"),
    ):
        with pytest.raises(UsageError, match=message):
            command.main(f"--load {run} {flags}".split())
    again = f"--load {run} --save {run} --data-path {data}"
    assert "has reached its end" in finetune(1, again).output
    more = finetune(1, again, "--epochs 2 --override-opt_param-scheduler --seq-length 64")
    assert more.column("consumed_samples").tolist() == [19, 22]
    assert "warning" not in more.output


def test_another_batch_size_on_resuming_keeps_the_epochs(chat_model, data, tmp_path):
    finetune(1, f"--load {chat_model} --data-path {data} --global-batch-size 6 --exit-interval 1 --save {tmp_path}/run")
    rest = finetune(1, f"--load {tmp_path}/run --data-path {data} --global-batch-size 3")
    assert rest.column("consumed_samples").tolist() == [9, 11]


@pytest.mark.parametrize(
    ("sizes", "batch"), [({"train_micro_batch_size_per_gpu": 2}, 6), ({"train_batch_size": 9}, 9), ({}, 3)]
)
def test_the_default_batch_gives_way_to_a_deepspeed_json(sizes, batch, chat_model, data, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"gradient_accumulation_steps": 3, **sizes}))
    result = finetune(
        1, f"--load {chat_model} --data-path {data} --train-iters 1 --deepspeed_config {tmp_path}/ds.json"
    )
    assert result.steps[0].batch_size == batch


def test_a_split_that_holds_nothing_out_is_reported(chat_model, data):
    assert "no validation data" in finetune(1, f"--load {chat_model} --data-path {data} --split 99,1").output


def test_only_the_conversations_need_to_fit_the_models_positions(chat_model, data, tmp_path):
    assert "own 128, and" not in finetune(1, f"--load {chat_model} --data-path {data} --seq-length 512").output
    config = transformers.GPT2Config(vocab_size=chats.WORDS, n_layer=1, n_positions=64, n_embd=8, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt")
    chats.save_tokenizer(tmp_path / "gpt")
    flags = f"--load {tmp_path}/gpt --seq-length 512 --micro-batch-size 4"
    assert len(finetune(1, flags, f"--data-path {data}").steps) == 2
    long = chats.write(tmp_path / "long.jsonl", chats.conversations([70]))
    with pytest.raises(UsageError, match="use --seq-length 64 with --long-conversations"):
        command.main(f"{flags} --data-path {long}".split())


def test_dpo_does_not_take_trained_weights_for_the_reference(chat_model, pairs, tmp_path):
    flags = f"--data-path {pairs} --objective dpo --global-batch-size 2 --lr-decay-style constant --save {tmp_path}/run"
    finetune(1, f"--load {chat_model} --train-iters 1", flags)
    (margins,) = json.loads((latest(tmp_path / "run") / "manifest.json").read_text())["objective"][
        "reference_margins"
    ].values()
    assert len(margins) == 2
    with pytest.raises(AssertionError, match="2 pairs that it did not when it began"):
        finetune(1, f"--load {tmp_path}/run --train-iters 2", flags)


def _finetune_on_a_file_for_each_rank(model, files):
    with pytest.raises(UsageError) as raised:
        command.main(f"--load {model} --data-path {files[dist.get_rank()]}".split())
    return str(raised.value)


def test_ranks_that_read_different_conversations_stop_before_they_train(chat_model, data, tmp_path):
    other = chats.write(tmp_path / "other.jsonl", chats.conversations(REPLIES, seed=1))
    messages = on_ranks(2, _finetune_on_a_file_for_each_rank, chat_model, [data, other])
    assert all("tokenized the conversations differently" in message for message in messages)


def test_a_preview_trains_and_saves_nothing(chat_model, data, tmp_path):
    result = finetune(1, f"--load {chat_model} --data-path {data} --preview 1 --save {tmp_path}/run")
    assert chats.conversations(REPLIES)[0]["messages"][1]["content"] in result.output
    assert not result.steps
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 2 --train-iters 3", "--epochs and --train-iters each set"),
        ("--epochs 0", "--epochs must be positive"),
        ("--dpo-beta 0.2", "--dpo-beta needs --objective dpo"),
        ("--train-tokens 100", "does not take --train-tokens"),
        ("--eod-mask-loss", "does not take --eod-mask-loss"),
        ("--rampup-batch-size 2 2 8", "give --train-samples"),
        ("--lr-warmup-samples 4", "give --train-samples"),
        ("--split 0,1", "leaves no conversation to train on"),
        ("--split 9,1 --valid-data-path chats.jsonl", "--split divides --data-path"),
        ("--seq-length 20", r"chats\.jsonl.*2"),
    ],
)
def test_what_cannot_be_followed_is_refused(flags, message, chat_model, data):
    with pytest.raises(UsageError, match=message):
        command.main(f"--load {chat_model} --data-path {data} {flags}".split())


@pytest.mark.parametrize(("flags", "message"), [("--data-path x", "give --load"), ("--load x", "give --data-path")])
def test_the_model_and_the_data_are_required(flags, message):
    with pytest.raises(UsageError, match=message):
        command.main(flags.split())


@pytest.mark.parametrize("flags", ["", pytest.param("--objective dpo --shrink", marks=pytest.mark.slow)])
def test_verify_takes_the_same_flags(flags, chat_model, data, capsys):
    verify.main(f"--load {chat_model} --data-path {data.parent}/*.jsonl {layout(sp=2, zero=2)} {flags}".split())
    output = capsys.readouterr().out
    assert f"with --objective {'dpo' if flags else 'sft'}" in output
    assert "\nMATCH" in output
