"""The dearest data that a run can meet: every sample is one document of the full length, and all its tokens count."""

import numpy as np

from megatron.config.finetune import FinetuneRun
from megatron.config.run import RunConfig
from megatron.data.chats import Conversation
from megatron.data.tokenizer import build_tokenizer
from megatron.parallel import Mesh
from megatron.planning.tracing.fake_machine import replace_attributes
from megatron.training.finetuning.splits import Split
from megatron.training.finetuning.tasks import TASKS
from megatron.training.task import Task, hidden_spec_of
from megatron.training.timers import Timers


class _Texts:
    def __init__(self, samples: int, length: int) -> None:
        self._samples, self._length = samples, length

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"text": np.zeros(self._length + 1, np.int64)}


class _TextTask(Task):
    def datasets(self, samples: tuple[int, int, int]) -> tuple[_Texts, None, None]:
        return _Texts(samples[0], self.run.data.seq_length), None, None


class _Chats:
    fingerprint = "traced"

    def __init__(self, run: FinetuneRun) -> None:
        sides = 2 if run.finetuning.objective == "dpo" else 1
        self.lengths = np.full((run.schedule.global_batch_size, sides), run.data.seq_length)
        self.target_counts = self.lengths - 1

    def __getitem__(self, index: int) -> tuple[Conversation, ...]:
        return tuple(Conversation(np.zeros(length, np.int64), np.arange(length) > 0) for length in self.lengths[index])


def full_length_task(run: RunConfig, mesh: Mesh) -> Task:
    tokenizer, timers = build_tokenizer(run.tokenizer), Timers(0, "max", mesh.world)
    if not isinstance(run, FinetuneRun):
        return _TextTask(run, tokenizer, timers)
    chats = _Chats(run)
    task = TASKS[run.finetuning.objective](run, tokenizer, timers, (Split(chats, seed=run.loop.seed), None, None), {})
    record = int(chats.lengths[0].sum())
    row = record * max(1, run.schedule.micro_batch_size * run.data.seq_length // record)
    replace_attributes(task, hidden_spec=lambda model: hidden_spec_of(model, row, 1))  # no other stage sends a header
    if run.finetuning.objective == "dpo":
        # The other ranks' scores would be missing, and scoring needs less memory than a step.
        replace_attributes(task, _measure=lambda trainer, split, records: dict.fromkeys(map(str, records), 0.0))
    return task
