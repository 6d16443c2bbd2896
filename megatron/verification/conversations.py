"""Random conversations, for verifying the objectives of `finetune`."""

import numpy as np

from megatron.config.finetune import FinetuneRun
from megatron.data.chats import Conversation
from megatron.data.tokenizer import Tokenizer
from megatron.training.finetuning.splits import Split
from megatron.training.finetuning.tasks import TASKS
from megatron.training.task import Task
from megatron.training.timers import Timers


class _RandomChats:
    """Most are short, so that rows hold several. About half of their tokens are targets."""

    fingerprint = "random"

    def __init__(self, run: FinetuneRun, words: int) -> None:
        shape = (
            run.schedule.global_batch_size * (run.schedule.train_iters or 1),
            2 if run.finetuning.objective == "dpo" else 1,
        )
        shares = np.random.default_rng(0).random(shape) ** 2
        self.lengths, self._words = np.maximum(2, np.rint(shares * run.data.seq_length).astype(np.int64)), words
        records = (self[index] for index in range(len(self.lengths)))
        self.target_counts = np.array([[each.is_target.sum() for each in record] for record in records])

    def __getitem__(self, index: int) -> tuple[Conversation, ...]:
        generator, conversations = np.random.default_rng(index), []
        for length in self.lengths[index]:
            is_target = np.arange(length) >= generator.integers(1, length)
            conversations.append(Conversation(generator.integers(self._words, size=length), is_target))
        return tuple(conversations)


def random_chat_task(run: FinetuneRun, tokenizer: Tokenizer, timers: Timers) -> Task:
    training = Split(_RandomChats(run, tokenizer.vocab_size), seed=run.loop.seed)
    return TASKS[run.finetuning.objective](run, tokenizer, timers, (training, None, None), {})
