"""`SequenceParallelTrainer` against the same transformers model in one process."""

import copy
import os
from unittest import mock

import pytest
import torch
import transformers

import megatron
from megatron.errors import UsageError
from megatron.parallel.mesh import Mesh
from tests.any_model.models import DEVICE, batch_of, tiny
from tests.ranks import on_ranks

peft = pytest.importorskip("peft")  # it brings accelerate, which Trainer needs

ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}


def with_arguments(test, folder, settings):
    from accelerate.state import AcceleratorState

    settings = ONE_STEP | {"per_device_train_batch_size": 1, "logging_steps": 1, "use_cpu": DEVICE == "cpu"} | settings
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1"):
        try:
            test(transformers.TrainingArguments(str(folder), **settings))
        finally:
            AcceleratorState._reset_state()  # accelerate keeps its first precision for the life of the process


def rows_of(batch):
    return [{name: tensor[row].cpu() for name, tensor in batch.items()} for row in range(len(batch["input_ids"]))]


def assert_one_step(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        expected = theirs.data - theirs.grad if theirs.requires_grad else theirs.data
        torch.testing.assert_close(ours.data, expected, atol=2e-5, rtol=1e-4)


def accumulate_with_peft(arguments):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(tiny("granite"), lora)
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), Mesh(cp=2))
    batches = [batch_of("padded", seed) for seed in range(2)]
    whole = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    trainer = megatron.SequenceParallelTrainer(model, arguments, train_dataset=rows_of(whole))
    evaluated, trained = trainer.evaluate(rows_of(whole))["eval_loss"], trainer.train().training_loss
    loss = reference(**whole).loss
    loss.backward()
    assert (evaluated, trained) == pytest.approx((loss.item(), loss.item()), rel=1e-5)
    assert_one_step(model, reference)


def test_a_step_with_peft_accumulation_and_recomputation_is_one_process_s(tmp_path):
    settings = {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2, "gradient_checkpointing": True}
    on_ranks(2, with_arguments, accumulate_with_peft, tmp_path, settings)


def average_the_rows(arguments):
    reference, batch = tiny("granite"), batch_of("padded")
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), Mesh(sp=2))
    megatron.SequenceParallelTrainer(model, arguments, train_dataset=rows_of(batch)).train()
    for row in range(2):
        (reference(**{name: tensor[row, None] for name, tensor in batch.items()}).loss / 2).backward()
    assert_one_step(model, reference)


def test_a_batch_keeps_its_own_count_of_tokens_if_they_are_not_averaged_across_devices(tmp_path):
    on_ranks(2, with_arguments, average_the_rows, tmp_path, {"average_tokens_across_devices": False})


def train_twice(arguments):
    mesh, reference, batch = Mesh(cp=2), tiny("granite", initializer_range=0.05), batch_of("padded")
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), mesh)
    for _ in range(2):
        reference.load_state_dict(model.state_dict())
        loss = megatron.SequenceParallelTrainer(model, arguments, train_dataset=rows_of(batch)).train().training_loss
        assert loss == pytest.approx(reference(**batch).loss.item(), abs=0.02)
    for ours in model.parameters():
        first, second = mesh.world.all_gather(ours.data[None])
        assert torch.equal(first, second)
    with pytest.raises(UsageError, match="already"):
        megatron.init_sequence_parallel(model, mesh)


def test_a_second_trainer_takes_a_model_that_the_first_trained_in_bf16(tmp_path):
    on_ranks(2, with_arguments, train_twice, tmp_path, {"bf16": True})


def add_noise(arguments):
    model = megatron.init_sequence_parallel(tiny("granite"), Mesh(sp=2))
    with pytest.raises(UsageError, match="neftune_noise_alpha"):
        megatron.SequenceParallelTrainer(model, arguments)


def test_neftune_is_refused(tmp_path):
    on_ranks(2, with_arguments, add_noise, tmp_path, {"neftune_noise_alpha": 5.0})
