"""The covering array's runs of `finetune`: their starting point and data, and their losses in the plain loop."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from megatron.checkpointing import hf_files, native
from megatron.checkpointing.source import logical_tensors
from megatron.config.arguments import parse_run
from megatron.config.run import TokenizerConfig
from megatron.parallel.group import Group
from tests import reference
from tests.finetuning import chats
from tests.training import plain_loop

BETA = 0.3


class ChatRun:
    """Every batch is the whole of its split, so that the order does not matter."""

    def __init__(self, objective, samples, folder):
        self.objective, self.folder = objective, folder
        make = chats.pairs if objective == "dpo" else chats.conversations
        replies = [1 + 5 * number % 6 for number in range(samples)]
        self.records = {split: make(replies, seed) for seed, split in enumerate(("train", "valid", "test"))}
        self._reference = {}

    def argv(self, pretraining_argv):
        """The same flags, with conversations in the place of the corpus and its tokenizer."""
        argv = list(pretraining_argv)
        for flag in ("--data-path", "--split", "--tokenizer-type", "--vocab-size"):
            del argv[argv.index(flag) : argv.index(flag) + 2]
        if not (self.folder / "run/latest_checkpointed_iteration.txt").exists():
            argv += ["--load", str(self.folder / "start")]
        for split, records in self.records.items():
            argv += [f"--{split}-data-path", str(chats.write(self.folder / f"{split}.jsonl", records))]
        if self.objective == "dpo":
            argv += ["--objective", "dpo", "--dpo-beta", str(BETA)]
        return argv

    def train(self, argv):
        """Saves the initial weights for the run to start from, and gives what the run must compute."""
        run = parse_run(argv)
        config = replace(run.model, vocab_size=chats.WORDS, fp16=False, bf16=False)
        weights = plain_loop.initial_weights(config, run.loop.seed)
        tensors = [("weights", part, weights[name].float()) for name, part in logical_tensors(config).items()]
        chats.save_tokenizer(self.folder / "tokenizer")
        files = hf_files.gather(
            {}, TokenizerConfig(tokenizer_type="HFTokenizer", tokenizer_model=f"{self.folder}/tokenizer")
        )
        if not (self.folder / "start").exists():
            native.save(self.folder / "start", 0, config, tensors, {}, Group(), files)
        with torch.no_grad():
            for split in self.records if self.objective == "dpo" else ():
                self._reference[split] = chats.margins(_logits_of(config, weights), self.records[split])
        return plain_loop.train(argv, self._loss)

    def _loss(self, run, weights, split, number):
        """Each conversation is balanced alone, and weighs as its share of the batch's tokens."""
        records, lengths, balances = self.records[split], [], []

        def logits_of(ids):
            routers = []
            logits, _ = reference.gpt(run.model, weights, ids, routers=routers)
            lengths.append(ids.numel())
            balances.append(ids.numel() * plain_loop.balance_loss(run.model, routers))
            return logits

        if self.objective == "sft":
            loss = chats.sft_loss(logits_of, records)
        else:
            loss = -F.logsigmoid(BETA * (chats.margins(logits_of, records) - self._reference[split])).mean()
        return loss, sum(balances) / sum(lengths)


def _logits_of(config, weights):
    return lambda ids: reference.gpt(config, weights, ids)[0]
