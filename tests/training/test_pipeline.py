"""What is particular to pipelines. test_matrix.py trains them together with every other feature."""

import math
from collections import Counter, deque
from dataclasses import replace
from itertools import accumulate, product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.config.run import DataConfig, OptimizerConfig
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from tests import reference
from tests.models import GPT, LLAMA, assert_matches, reader, sample
from tests.ranks import on_ranks
from tests.training.runs import (
    ADAM,
    INTERLEAVED,
    MODELS,
    SGD,
    assert_same_run,
    assert_same_tensors,
    layout,
    pretrain,
    refusal,
    saved_tensors,
)

DEEP = "--num-layers 5"


def test_the_batch_may_grow_and_need_not_fill_the_interleaved_pipeline(corpus, one_process, tmp_path):
    flags = MODELS["gpt"], ADAM, "--num-layers 9 --log-params-norm"
    flags += ("--global-batch-size 10 --train-samples 18 --rampup-batch-size 2 4 4",)
    expected, folder = one_process(*flags)
    result = pretrain(4, corpus, *flags, layout(pp=4, zero=1), INTERLEAVED, f"--save {tmp_path}")
    assert result.column("batch_size").tolist() == [2, 6, 10]
    assert_same_run(result, expected)
    assert_matches(result.column("params_norm"), expected.column("params_norm"))
    assert_same_tensors(tmp_path, folder)


def test_the_loss_scale_falls_on_all_stages_together(corpus):
    flags = MODELS["gpt"], SGD, f"--fp16 --initial-loss-scale {2**21} --hysteresis 1 --train-iters 8 --eval-iters 0"
    expected, result = pretrain(1, corpus, *flags), pretrain(2, corpus, *flags, layout(pp=2))
    assert set(result.column("skipped").tolist()) == {0, 1}
    assert result.column("loss_scale").tolist() == expected.column("loss_scale").tolist()


@pytest.mark.parametrize("model", MODELS)
def test_a_run_moves_out_of_a_pipeline_and_into_another(model, corpus, one_process, tmp_path):
    flags = MODELS[model], ADAM, DEEP, "--train-iters 4 --global-batch-size 4 --eval-iters 0"
    expected, folder = one_process(*flags)
    layouts = [
        (4, layout(2, 1, 1, pp=2)),
        (4, layout(4, 1, 3)),
        (2, layout(sp=2)),
        (4, layout(pp=2, zero=3) + " " + INTERLEAVED),
    ]
    steps = [
        pretrain(ranks, corpus, *flags, each, f"--exit-interval 1 --save {tmp_path} --load {tmp_path}").column("loss")
        for ranks, each in layouts
    ]
    assert_matches(torch.cat(steps), expected.column("loss"))
    assert_same_tensors(tmp_path, folder)


def test_a_pipeline_with_dropout_resumes_bit_for_bit(corpus, tmp_path):
    flags = MODELS["gpt"], ADAM, DEEP, layout(pp=2, zero=2), INTERLEAVED, "--hidden-dropout 0.1 --attention-dropout 0.1"
    pretrain(4, corpus, *flags, f"--save {tmp_path}/whole --save-interval 2")
    pretrain(4, corpus, *flags, f"--save {tmp_path}/parts --load {tmp_path}/whole --load-tag iter_0000002")
    whole, parts = saved_tensors(tmp_path / "whole"), saved_tensors(tmp_path / "parts")
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


def test_more_stages_than_layers_are_refused(corpus):
    assert "each stage needs a layer" in refusal(4, corpus, MODELS["gpt"], SGD, layout(pp=4))


def engine_and_runner(config, mesh, zero_stage):
    from megatron.data.batch import Batch
    from megatron.training.engine import Engine
    from megatron.training.pipeline import Stages, run_passes
    from megatron.training.task import Task, mean_loss
    from megatron.training.timers import Timers

    class Given(Task):
        def loss(self, batches, model):
            ids, labels, segments, loss_mask = (tensor.to(launch.local_device()) for tensor in next(batches))
            return mean_loss(model, Batch(ids, labels, loss_mask, None, segments)), {}

    def build():
        return Stages.build(lambda stage: GPTModel(config, mesh=mesh, stage=stage), mesh, 1)

    engine = Engine(build, config, OptimizerConfig(zero_stage=zero_stage, clip_grad=0), mesh)
    engine.load({"master": reader(reference.random_weights(config))})
    task = Given(None, None, Timers(0, "max", mesh.world))
    return engine, lambda batches: [loss for loss, _ in run_passes(engine, task, [iter(batches)], len(batches), True)]


def check_changing_lengths():
    config, mesh = replace(GPT, num_layers=5), Mesh(pp=2)
    engine, run = engine_and_runner(config, mesh, 2)
    numbers = [layer.layer_number for layer in engine.model[0].encoder.layers]
    assert numbers == [[1, 2, 3], [4, 5]][mesh.pp_rank]
    for lengths in ([8], [12], [6, 9, 7]):
        batches, weights = (
            [sample(length=length) for length in lengths],
            reference.leaves(reference.random_weights(config)),
        )
        expected = torch.stack(
            [
                (reference.token_losses(reference.gpt(config, weights, ids, mask)[0], labels) * counted).sum()
                / counted.sum()
                for ids, labels, mask, counted in batches
            ]
        )
        expected.mean().backward()
        losses, norm = run(batches), engine.step(0.0, 0.0).grad_norm
        assert norm == pytest.approx(torch.nn.utils.get_total_norm([w.grad for w in weights.values()]).item(), rel=1e-5)
        if mesh.pp_rank:
            assert_matches(torch.stack(losses), expected)
    engine.close()


def test_five_layers_over_two_stages_take_batches_of_any_length():
    on_ranks(2, check_changing_lengths)


def check_skip(zero_stage):
    mesh = Mesh(pp=2)
    engine, run = engine_and_runner(GPT, mesh, zero_stage)
    before = [values.clone() for _, _, values in engine.state.tensors()]
    # The first stage's backward pass comes last, so its NaN reaches no other stage by itself.
    weight = engine.model[0].encoder.layers[0].mlp.dense_h_to_4h.weight
    poison = weight.register_hook(lambda grad: grad * (math.nan if mesh.world.rank == 1 else 1))
    run([sample()] * 2)
    assert engine.step(0.1, 0.1).skipped
    assert all(map(torch.equal, before, [values for _, _, values in engine.state.tensors()]))
    poison.remove()
    run([sample()] * 2)
    assert not engine.step(0.1, 0.1).skipped
    engine.close()


@pytest.mark.parametrize("zero_stage", range(4))
def test_a_nan_on_one_stage_skips_the_step_on_all(zero_stage):
    on_ranks(4, check_skip, zero_stage)


def logged_batch(stages, micro_batches, promised_length=13):
    """A batch of the standard task on two ranks: its passes, and where each message sets off and is waited for."""
    from megatron.training.engine import Engine
    from megatron.training.pipeline import Stages, run_passes
    from megatron.training.task import Task
    from megatron.training.timers import Timers

    config, mesh, events, numbers = replace(LLAMA, num_layers=4), Mesh(pp=2), [], Counter()
    engine = Engine(
        lambda: Stages.build(lambda stage: GPTModel(config, mesh=mesh, stage=stage), mesh, stages),
        config,
        OptimizerConfig(),
        mesh,
    )
    run = SimpleNamespace(data=DataConfig(seq_length=promised_length), schedule=SimpleNamespace(micro_batch_size=3))
    task = Task(run, SimpleNamespace(eod=0), Timers(0, "max", mesh.world))
    start, backward = dist.batch_isend_irecv, engine.backward

    def logged_start(operations):
        names = []
        for each in operations:
            assert each.tensor.shape == (13, 3, 32), "no header may travel"
            kind = f"{each.op.__name__[1:]} {'hidden' if each.group is mesh.pp_group.handle else 'grad'}"
            names.append(f"{kind} {numbers[kind]}")
            numbers[kind] += 1
        events.extend(names)
        works = start(operations)

        def wait():
            events.extend(f"wait {name}" for name in names)
            for work in works:
                work.wait()

        return [SimpleNamespace(wait=wait)]

    def logged_backward(*args, **kwargs):
        backward(*args, **kwargs)
        events.append("BACKWARD")

    engine.backward = logged_backward
    engine.model.register_forward_hook(lambda *_: events.append("FORWARD"))
    batches = [iter([{"text": sample(length=14)[0].cpu()}] * micro_batches) for _ in range(stages)]
    try:
        with mock.patch.object(dist, "batch_isend_irecv", logged_start):
            run_passes(engine, task, batches, micro_batches, trains=True)
    finally:
        engine.close()
    return events


def test_a_send_travels_under_the_next_pass_and_a_hidden_state_arrives_under_the_one_before():
    first, last = on_ranks(2, logged_batch, 1, 2)
    assert first == [
        *("FORWARD", "send hidden 0"),
        *("FORWARD", "wait send hidden 0", "send hidden 1", "recv grad 0"),
        *("wait recv grad 0", "BACKWARD", "recv grad 1"),
        *("wait recv grad 1", "BACKWARD", "wait send hidden 1"),
    ]
    assert last == [
        "recv hidden 0",
        *("wait recv hidden 0", "FORWARD", "recv hidden 1", "BACKWARD", "send grad 0"),
        *("wait recv hidden 1", "FORWARD", "BACKWARD", "wait send grad 0", "send grad 1"),
        "wait send grad 1",
    ]


def test_in_the_interleaved_steady_state_every_message_travels_under_a_pass():
    events = on_ranks(2, logged_batch, 2, 6)[0]
    started = [event for event in events if event.startswith(("send", "recv"))]
    assert sorted(f"wait {event}" for event in started) == sorted(e for e in events if e.startswith("wait"))
    steady = events[events.index("BACKWARD") : len(events) - events[::-1].index("FORWARD")]
    spans = [steady[steady.index(e) : steady.index(f"wait {e}")] for e in started if {e, f"wait {e}"} <= set(steady)]
    assert len(spans) > 12
    assert all({"FORWARD", "BACKWARD"} & set(span) for span in spans)


def check_broken_promise():
    if dist.get_rank() == 0:
        with pytest.raises(UsageError, match=r"are \[13, 3, 32\] in torch.float32, but .* \[12, 3, 32\]"):
            logged_batch(1, 1, promised_length=12)
    else:
        with mock.patch("megatron.training.pipeline.run_passes"):  # nothing will be sent to it
            logged_batch(1, 1, promised_length=12)


def test_a_stage_refuses_to_send_another_shape_than_its_task_promised():
    on_ranks(2, check_broken_promise)


def blocking_exchanges(rank, ranks, stages, count, trains, is_early):
    """The messages of each of a rank's exchanges, as (from, to, micro-batch) by the stages' numbers."""
    from megatron.training.pipeline import Pass, actions, rounds

    exchanges, outbox, inbox = deque(), {}, {}
    for action in actions(rounds(rank, ranks, stages, count, trains), rank, ranks, stages, is_early):
        way = action.is_forward
        if isinstance(action, Pass):
            assert inbox.pop(way, None) == (action if action.has_source(rank, ranks, stages) else None)
            assert way not in outbox
            if action.has_target(rank, ranks, stages):
                outbox[way] = action
            if rank == 0 < ranks - 1 and action == (False, 0, count - 1):
                exchanges.append({"the tied table's gradient"})
            continue
        assert action.sender == outbox.pop(way, None)
        messages = set()
        if sender := action.sender:
            here = sender.stage * ranks + rank
            messages.add((here, here + sender.step, sender.micro_batch))
        if receiver := action.receiver:
            assert way not in inbox
            inbox[way], here = receiver, receiver.stage * ranks + rank
            messages.add((here - receiver.step, here, receiver.micro_batch))
        exchanges.append(messages)
    assert not outbox and not inbox
    if trains and rank == ranks - 1 > 0:
        exchanges.append({"the tied table's gradient"})
    return exchanges


SIZES = [(1, 1), *product((2, 3, 4, 7), (1, 2, 3))]


@pytest.mark.parametrize(("ranks", "stages"), SIZES)
@pytest.mark.parametrize("trains", [True, False])
def test_the_schedule_has_every_pass_once_and_holds_few_micro_batches(ranks, stages, trains):
    from megatron.training.pipeline import Pass, actions, rounds

    for count, rank, is_early in product(range(1, 4 * ranks), range(ranks), (True, False)):
        schedule = actions(rounds(rank, ranks, stages, count, trains), rank, ranks, stages, is_early)
        order = [each for each in schedule if isinstance(each, Pass)]
        assert sorted(order) == sorted(product({True, not trains}, range(stages), range(count)))
        places = {each: index for index, each in enumerate(order)}
        assert all(places[True, *each[1:]] <= index for each, index in places.items())
        if trains:
            held = max(accumulate(1 if each.is_forward else -1 for each in order))
            assert held <= (ranks - rank if stages == 1 else (stages + 1) * ranks)
            assert order[-1] == (False, 0, count - 1)


@pytest.mark.parametrize(("ranks", "stages"), SIZES)
@pytest.mark.parametrize("trains", [True, False])
def test_the_schedule_would_end_even_if_every_exchange_blocked(ranks, stages, trains):
    """A later wait, or a wait for the whole device at any point, asks no more of the other ranks than this does."""
    for count, is_early in product(range(1, 4 * ranks), (True, False)):
        exchanges = [blocking_exchanges(rank, ranks, stages, count, trains, is_early) for rank in range(ranks)]
        # The strictest network: an exchange ends only while all of its partners are in the matching ones.
        while any(exchanges):
            ready = {rank for rank in range(ranks) if exchanges[rank]}
            for _ in range(ranks):
                present = Counter(message for rank in ready for message in exchanges[rank][0])
                ready = {rank for rank in ready if all(present[message] == 2 for message in exchanges[rank][0])}
            assert ready, f"a deadlock with {count} micro-batches"
            for rank in ready:
                exchanges[rank].popleft()
