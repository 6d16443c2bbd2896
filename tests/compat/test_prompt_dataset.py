"""`SupervisedDataset`, as `finetune_llama.py` uses it."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import megatron
from megatron.errors import UsageError
from tests.checkpointing.sources import load_hf, make_hf
from tests.compat.test_scripts import command_line
from tests.ranks import on_ranks
from tests.training.runs import _pretrain

LENGTH = 272
RECORDS = [
    {"instruction": "Add {x}.", "input": "2 + 3", "output": "5"},
    {"instruction": "Greet.", "input": "", "output": "Grüß dich!"},
    {"instruction": "Count.", "output": "one two three " * 20},
    {"instruction": "Name a colour.", "output": "Blue."},
]
PLAIN = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:"
)
WITH_INPUT = PLAIN.replace("task.", "task, paired with an input that provides further context.").replace(
    "### Response", "### Input:\n{input}\n\n### Response"
)


def make_llama(folder, **special_tokens):
    """With a tokenizer of bytes that begins each text with `<s>`."""
    words = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    make_hf(folder, vocab_size=len(words), max_position_embeddings=LENGTH)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", **special_tokens}
    PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)
    (folder / "data.json").write_text(json.dumps(RECORDS, indent=1))


def response_losses(folder):
    """transformers' mean loss on each record's response and end of text."""
    model, tokenizer, losses = load_hf(folder), AutoTokenizer.from_pretrained(folder), []
    for record in RECORDS:
        prompt = (WITH_INPUT if record.get("input") else PLAIN).format_map(record)
        ids = torch.tensor([tokenizer.encode(f"{prompt}{record['output']}</s>")[: LENGTH + 1]])
        labels = ids.clone()
        labels[:, : len(tokenizer.encode(prompt))] = -100
        losses.append(model(ids, labels=labels).loss.item())
    return losses


def flags(folder):
    return f"""
        --load {folder} --finetune --tokenizer-type HFTokenizer --tokenizer-model {folder}
        --seq-length {LENGTH} --micro-batch-size 1 --global-batch-size 2 --train-iters 3 --lr 0 --num-workers 0
        --attention-dropout 0 --hidden-dropout 0 --deepspeed --repeated-dataloader --data-path {folder}/data.json
    """.split()


def finetune(argv):
    from megatron.arguments import core_transformer_config_from_args
    from megatron.data.prompt_dataset import SupervisedDataset
    from megatron.model import GPTModelPipe
    from megatron.training import pretrain

    def provide_datasets(counts):
        return SupervisedDataset(megatron.get_args().data_path[0], megatron.get_tokenizer()), None, None

    def shift(batch):
        labels = batch["labels"][:, 1:]
        return (batch["input_ids"][:, :-1], None, None), (labels, labels != megatron.get_tokenizer().pad)

    def provide_model(**_):
        model = GPTModelPipe(core_transformer_config_from_args(megatron.get_args()))
        model._megatron_batch_fn = shift
        return model

    with command_line(argv):
        return _pretrain(argv, lambda _: pretrain(provide_datasets, provide_model, None, None))


@pytest.mark.parametrize(("ranks", "tokens"), [(1, {}), (2, {"pad_token": "<unk>"})])
def test_the_loss_is_transformers_on_the_responses_alone(ranks, tokens, tmp_path):
    make_llama(tmp_path, **tokens)
    results = on_ranks(ranks, finetune, flags(tmp_path))
    first, second = torch.tensor(response_losses(tmp_path)).view(2, 2).mean(1).tolist()
    assert results[-1].column("loss").tolist() == pytest.approx([first, second, first], rel=1e-5)
    assert f"--seq-length {LENGTH} cuts 1 of 4 records, 0 within the prompt" in results[0].output


def refuses(folder):
    from megatron.data.prompt_dataset import SupervisedDataset

    faults = {
        "has no records": [],
        "line 1: it has no 'output'": [{"instruction": "a", "response": "b"}],
        "'output' is a list": [{"instruction": "a", "output": ["b"]}],
        "not a JSON object": ["a"],
        "not valid Unicode": [{"instruction": "\udce9", "output": "b"}],
        "leaves no response": [{"instruction": "a" * LENGTH, "output": "b"}],
    }
    with command_line(flags(folder)):
        megatron.initialize_megatron()
        for message, records in faults.items():
            (folder / "data.json").write_text(json.dumps(records))
            with pytest.raises(UsageError, match=message):
                SupervisedDataset(folder / "data.json", megatron.get_tokenizer())


def reads_other_keys(folder):
    from megatron.core import tensor_parallel

    from megatron.data.prompt_dataset import SupervisedDataset

    with command_line(flags(folder)):
        megatron.initialize_megatron()
        sample = SupervisedDataset(folder / "data.json", megatron.get_tokenizer())[0]
        with pytest.raises(UsageError, match=r"needs \['text'\], but .* has \['input_ids', 'labels'\]"):
            tensor_parallel.broadcast_data(["text"], sample, torch.int64)


def test_a_batch_function_for_plain_text_is_told_the_samples_keys(tmp_path):
    make_llama(tmp_path)
    on_ranks(1, reads_other_keys, tmp_path)


def test_a_faulty_file_is_refused_with_its_cause(tmp_path):
    make_llama(tmp_path)
    on_ranks(1, refuses, tmp_path)
