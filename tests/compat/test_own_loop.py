"""A loop of the script's own, on `setup_model_and_optimizer` or `get_megatron_optimizer`."""

import json
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import megatron
from megatron.errors import UsageError
from tests.compat.test_scripts import command_line, run_example
from tests.models import assert_matches
from tests.ranks import on_ranks
from tests.training.runs import ADAM, MODELS, SGD, assert_same_tensors, layout, short, words

RUN = "--seq-length 16 --lr-warmup-iters 1 --lr-decay-style cosine"
ENGINE = "--deepspeed --no-pipeline-parallel"
slow = pytest.mark.slow


def set_up(provider, by_parts):
    from megatron.checkpointing import load_checkpoint
    from megatron.optimizer import get_megatron_optimizer
    from megatron.training import get_model, get_optimizer_param_scheduler, setup_model_and_optimizer

    if not by_parts:
        return setup_model_and_optimizer(provider, None)
    model = get_model(provider)
    optimizer = get_megatron_optimizer(model)
    scheduler = get_optimizer_param_scheduler(optimizer)
    megatron.get_args().iteration = load_checkpoint(model, optimizer, scheduler)
    return model, optimizer, scheduler


def one_step(forward_step, batches, model, optimizer, scheduler):
    args, count, losses = megatron.get_args(), megatron.get_num_microbatches(), []
    if args.ds_pipeline_enabled:
        return model.train_batch(data_iter=batches).item(), model.get_global_grad_norm()
    optimizer.zero_grad()
    for _ in range(count):
        output, loss_func = forward_step(batches, model)
        loss, logged = loss_func(output)
        losses.append(logged["lm loss"].item() / count)
        if args.deepspeed:
            model.backward(loss)
            model.step()
        else:
            optimizer.scale_loss(loss / count).backward()
    if args.deepspeed:
        assert model.was_step_applied()
        return sum(losses), model.get_global_grad_norm()
    optimizer.reduce_model_grads(args, megatron.get_timers())
    is_updated, norm, zeros = optimizer.step(args, megatron.get_timers())
    assert (is_updated, zeros) == (True, None)
    scheduler.step(increment=args.global_batch_size)
    return sum(losses), norm


def own_loop(argv, end, by_parts=False):
    """Each step's loss and gradient norm."""
    from deepspeed.accelerator import get_accelerator
    from megatron.core import mpu

    from megatron.checkpointing import save_checkpoint

    # DeepSpeed refuses fp16 on processors where it is merely slow.
    with command_line(argv) as example, mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True):
        args = megatron.initialize_megatron(example["add_flags"])
        model, optimizer, scheduler = set_up(example["provide_model"], by_parts)
        data = example["provide_datasets"]([args.train_iters * args.global_batch_size, 8, 8])[0]
        rows = torch.arange(args.consumed_train_samples, 24).view(-1, args.data_parallel_size, args.micro_batch_size)
        batches = iter(DataLoader(data, batch_sampler=rows[:, mpu.get_data_parallel_rank()].tolist()))
        steps = []
        for _ in range(args.iteration, end):
            steps.append(one_step(example["forward_step"], batches, model[0], optimizer, scheduler))
            args.consumed_train_samples += args.global_batch_size
        save_checkpoint(end, model, optimizer, scheduler)
        return steps


def assert_same_steps(steps, expected):
    losses, norms = torch.tensor(steps, dtype=torch.float64).T
    assert_matches(losses, expected.column("loss"))
    assert_matches(norms, expected.column("grad_norm"))


@pytest.mark.parametrize(
    ("optimizer", "ranks", "first", "second", "by_parts"),
    [
        (ADAM, 1, "", ENGINE, False),
        (ADAM, 2, layout(2), "", True),
        (SGD, 2, f"{layout(zero=2)} {ENGINE}", f"{layout(pp=2)} --deepspeed", False),
        pytest.param(SGD, 2, layout(zero=2), layout(zero=1), True, marks=slow),
        pytest.param(SGD, 2, layout(zero=3), f"{layout(2, zero=3)} {ENGINE}", False, marks=slow),
        pytest.param(SGD, 2, layout(sp=2), f"{layout(2)} --sequence-parallel", True, marks=slow),
    ],
    ids=short,
)
def test_it_trains_and_resumes_as_pretrain_does(
    optimizer, ranks, first, second, by_parts, corpus, one_process, tmp_path
):
    expected, folder = one_process(MODELS["gpt"], optimizer, RUN)
    steps = []
    for end, flags in ((2, first), (3, second)):
        argv = words(corpus, MODELS["gpt"], optimizer, RUN, flags, f"--save {tmp_path} --load {tmp_path}")
        steps += on_ranks(ranks, own_loop, argv, end, by_parts)[-1]
    assert_same_steps(steps, expected)
    assert_same_tensors(tmp_path, folder)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--bf16 --hidden-dropout 0.2"),
        pytest.param(2, "--fp16 --loss-scale 128", marks=slow),
        pytest.param(2, f"{ENGINE} --num-experts 2 --moe-expert-parallel-size 2 --expert-interval 1", marks=slow),
    ],
    ids=short,
)
def test_it_rounds_drops_and_routes_as_pretrain_does(ranks, flags, corpus, tmp_path):
    argv = words(corpus, MODELS["gpt"], ADAM, RUN, flags)
    expected = on_ranks(ranks, run_example, argv)[-1]
    losses, norms = zip(*on_ranks(ranks, own_loop, [*argv, "--save", tmp_path], 3)[-1], strict=True)
    assert losses == pytest.approx([step.named_losses["lm loss"] for step in expected.steps], rel=1e-5)
    assert norms == pytest.approx(expected.column("grad_norm").tolist(), rel=1e-5)


def test_it_follows_the_jsons_scheduler_across_a_resume(corpus, one_process, tmp_path):
    rates = {"warmup_min_lr": 0.002, "warmup_max_lr": 0.01, "warmup_num_steps": 3}
    (tmp_path / "ds.json").write_text(json.dumps({"scheduler": {"type": "WarmupLR", "params": rates}}))
    flags = MODELS["gpt"], ADAM, f"--seq-length 16 {ENGINE} --deepspeed_config {tmp_path}/ds.json"
    expected, folder = one_process(*flags)
    argv = words(corpus, *flags, f"--save {tmp_path}/run --load {tmp_path}/run")
    assert_same_steps([step for end in (2, 3) for step in on_ranks(1, own_loop, argv, end)[0]], expected)
    assert_same_tensors(tmp_path / "run", folder)


def test_get_megatron_optimizer_leaves_the_checkpoint_flags_to_the_script(corpus, one_process, tmp_path):
    _, start = one_process(MODELS["gpt"], ADAM, RUN)
    flags = f"--load {start} --finetune --exit-on-missing-checkpoint --save-interval 2 --keep-checkpoints 1"
    argv = words(corpus, MODELS["gpt"], ADAM, RUN, flags)
    (expected,) = on_ranks(1, run_example, [*argv, "--save", tmp_path / "pretrain"])
    (steps,) = on_ranks(1, own_loop, [*argv, "--save", tmp_path / "own"], 3, True)
    assert_same_steps(steps, expected)


def with_own_engine(argv):
    import deepspeed
    from megatron.core import mpu

    from megatron.optimizer import get_megatron_optimizer
    from megatron.training import get_model, get_optimizer_param_scheduler

    with command_line(argv) as example:
        args = megatron.initialize_megatron(example["add_flags"])
        model = get_model(example["provide_model"])
        optimizer = get_megatron_optimizer(model)
        scheduler = get_optimizer_param_scheduler(optimizer)
        engine, *_ = deepspeed.initialize(
            model=model[0], optimizer=optimizer, lr_scheduler=scheduler, mpu=mpu, config=args.deepspeed_config_dict
        )
        batches, losses = iter(DataLoader(example["provide_datasets"]([24, 8, 8])[0], 2)), []
        for _ in range(12):
            output, loss_func = example["forward_step"](batches, engine)
            loss, _ = loss_func(output)
            losses.append(loss.item())
            engine.backward(loss)
            engine.step(lr_kwargs={"increment": 8})
        return losses


def test_with_deepspeed_the_optimizer_and_scheduler_suit_the_scripts_own_engine(corpus, one_process):
    (losses,) = on_ranks(1, with_own_engine, words(corpus, MODELS["gpt"], ADAM, RUN, ENGINE))
    expected, _ = one_process(MODELS["gpt"], ADAM, RUN)
    assert_matches(torch.tensor(losses).double().view(3, 4).mean(1), expected.column("loss"))


def refusals(argv):
    from megatron.training import setup_model_and_optimizer

    with command_line(argv) as example:
        args = megatron.initialize_megatron(example["add_flags"])
        for name, value in {"no_wd_decay_cond": max, "scale_lr_cond": max, "lr_mult": 2, "teacher": True}.items():
            with pytest.raises(UsageError, match=name):
                setup_model_and_optimizer(example["provide_model"], None, **{name: value})
        for name, message in {"async_save": "--async-save", "curriculum_learning_legacy": "curriculum"}.items():
            with mock.patch.object(args, name, True), pytest.raises(UsageError, match=message):
                setup_model_and_optimizer(example["provide_model"], None)
        (model,), optimizer, _ = setup_model_and_optimizer(example["provide_model"], None)
        model(torch.ones(1, 4, dtype=torch.long))[0].sum().backward()
        with pytest.raises(UsageError, match="cannot discard"):
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(UsageError, match="one lr"):
            optimizer.step()


def test_what_the_optimizer_cannot_do_is_refused_by_name(corpus):
    on_ranks(1, refusals, words(corpus, MODELS["gpt"], ADAM, layout(zero=1)))


def with_non_loss_data(argv):
    from megatron.training import pretrain

    def forward_step(batches, model):
        output, reduce = example["forward_step"](batches, model)
        return output, lambda losses, non_loss_data=False: losses.mean() if non_loss_data else reduce(losses)

    def process(collected, iteration, writer):
        assert writer is megatron.get_tensorboard_writer() is not None
        seen.append((iteration, len(collected), torch.stack(collected).mean().item()))

    seen = []
    with command_line(argv) as example:
        pretrain(
            example["provide_datasets"], example["provide_model"], None, forward_step, process, example["add_flags"]
        )
    return seen


def test_the_last_rank_processes_each_evaluations_non_loss_data(corpus, one_process, tmp_path):
    argv = words(corpus, MODELS["gpt"], ADAM, RUN, layout(pp=2), f"--tensorboard-dir {tmp_path}")
    first, last = on_ranks(2, with_non_loss_data, argv)
    assert (first, [seen[:2] for seen in last]) == ([], [(2, 4), (3, 4), (3, 4)])
    assert_matches(torch.tensor([seen[2] for seen in last]), one_process(MODELS["gpt"], ADAM, RUN)[0].validation)
