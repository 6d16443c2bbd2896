"""The instructions and responses that `finetune_llama.py` trains on."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from megatron.compat.global_vars import get_args
from megatron.compat.utils import print_rank_0
from megatron.data.chats.files import find_chat_files, place, read_records
from megatron.data.tokenizer import HFTokenizer, Tokenizer, added_tokens
from megatron.errors import UsageError

# Stanford Alpaca's prompts (github.com/tatsu-lab/stanford_alpaca, Apache License 2.0). Copyright 2023 Rohan Taori,
# Ishaan Gulrajani, Tianyi Zhang, Yann Dubois and Xuechen Li. A model expects the very words that it was trained on.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
PROMPT_DICT = {
    "prompt_input": (
        f"{_TASK}, paired with an input that provides further context. {_REQUEST}### Input:\n{{input}}\n\n### Response:"
    ),
    "prompt_no_input": f"{_TASK}. {_REQUEST}### Response:",
}


class SupervisedDataset(Dataset[dict[str, Tensor]]):
    """A sample has --seq-length + 1 `input_ids`, and `labels` with `tokenizer.pad` for the prompt and the padding."""

    def __init__(self, data_path: str, HFtokenizer: Tokenizer) -> None:
        if not isinstance(HFtokenizer, HFTokenizer):
            raise UsageError("SupervisedDataset needs --tokenizer-type HFTokenizer, with --tokenizer-model")
        self._tokenizer, self._length = HFtokenizer, get_args().seq_length + 1
        self._appended = len(added_tokens(HFtokenizer)[1])
        self._samples: list[tuple[Tensor, int]] = []  # the ids, and how many of them are the prompt's
        self._cut, self._with_turns = 0, 0
        for path in find_chat_files([str(data_path)]):
            for number, record in read_records(path):
                try:
                    self._add(record)
                except UsageError as error:
                    raise UsageError(f"{place(path, number)}: {error}") from None
        self._report(data_path)

    def _add(self, record: Any) -> None:
        if not isinstance(record, dict):
            raise UsageError('this is not a JSON object; a record looks like {"instruction": ..., "output": ...}')
        fields = {"instruction": _text(record, "instruction"), "input": _text(record, "input", default="")}
        prompt = PROMPT_DICT["prompt_input" if fields["input"] else "prompt_no_input"].format_map(fields)
        ids = [*self._tokenize(prompt + _text(record, "output")), self._tokenizer.eod]
        self._samples.append((torch.tensor(ids[: self._length], device="cpu"), len(self._tokenize(prompt))))
        self._cut += len(ids) > self._length
        self._with_turns += bool(record.get("history") or record.get("system"))

    def _tokenize(self, text: str) -> list[int]:
        """Without the end of text that some tokenizers append, which must not follow a prompt."""
        ids = self._tokenizer.tokenize(text)
        return ids[: len(ids) - self._appended]

    def _report(self, data_path: str) -> None:
        if not self._samples:
            raise UsageError(f"{data_path} has no records")
        limit = f"--seq-length {self._length - 1}"
        untrained = sum(prompt >= self._length for _, prompt in self._samples)
        if untrained == len(self):
            raise UsageError(f"every prompt of {data_path} fills {limit}, which leaves no response; raise it")
        if self._cut:
            print_rank_0(f"> warning: {limit} cuts {self._cut} of {len(self)} records, {untrained} within the prompt")
        if self._with_turns:
            print_rank_0(
                f"> warning: Alpaca's prompt leaves out the 'history' or 'system' of {self._with_turns} records; "
                "`python -m megatron finetune` reads them"
            )
        if self._tokenizer.pad == self._tokenizer.eod:
            print_rank_0(
                "> warning: the tokenizer pads with its end of text, so the model will not learn to end a response; "
                "remove its pad_token, or choose another"
            )

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids, prompt = self._samples[index]
        pad = self._tokenizer.pad
        inputs = ids.new_full((self._length,), pad if pad >= 0 else self._tokenizer.eod)
        labels = ids.new_full((self._length,), pad)
        inputs[: len(ids)], labels[prompt : len(ids)] = ids, ids[prompt:]
        return {"input_ids": inputs, "labels": labels}


def _text(record: dict[str, Any], key: str, default: str | None = None) -> str:
    value = default if record.get(key) is None else record[key]
    if value is None:
        raise UsageError(f"it has no {key!r} among {list(record)}; a record needs 'instruction' and 'output'")
    if isinstance(value, list | dict):
        raise UsageError(f"{key!r} is a {type(value).__name__}; it must be a string")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise UsageError(f"{key!r} is not valid Unicode; save the file as UTF-8") from None
    return str(value)
