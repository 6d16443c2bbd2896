"""The task for each --objective."""

from megatron.training.finetuning.preference import PreferenceTask
from megatron.training.finetuning.supervised import SupervisedTask

TASKS = {"sft": SupervisedTask, "dpo": PreferenceTask}
