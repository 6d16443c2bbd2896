"""A script's own parameters and buffers, and frozen weights, against one process."""

import json
import re
import warnings
from functools import cache, partial

import pytest
import torch
from torch import nn

import megatron
from megatron.arguments import core_transformer_config_from_args
from megatron.cli import convert, inspect
from megatron.errors import UsageError
from megatron.model import GPTModel, ParallelAttention, ParallelTransformerLayer
from megatron.parallel import Mesh
from tests.compat.test_scripts import CHUNKED, command_line
from tests.models import assert_matches, sample
from tests.ranks import on_ranks
from tests.training.runs import (
    ADAM,
    INTERLEAVED,
    MODELS,
    SEQUENCE,
    SGD,
    _pretrain,
    assert_same_run,
    assert_same_tensors,
    latest,
    layout,
    saved_tensors,
    short,
    words,
)

SIZES = f"{MODELS['gpt']} --num-layers 4 --seq-length 16 --global-batch-size 4 --log-params-norm"
PER_LAYER = "mlp.adapter.weight", "mlp.adapter.bias", "input_layernorm.gain", "self_attention.dense.gate"
OWN = {
    *(f"own.encoder.layers.{index}.{name}" for index in range(4) for name in PER_LAYER),
    *("own.embedding.shift", "own.encoder.common", "own.wrapper.power", "own.wrapper.calls", "own.wrapper.flags"),
}


def drawn(seed, *shape):
    """The same in every pipeline layout, and whatever ZeRO-3 makes the default dtype."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return nn.Parameter(0.2 * values.to(torch.get_default_device()))


class Wrapper(nn.Module):
    """Every stage has its parameter, and only the last one's has an effect."""

    def __init__(self, gpt, counts_once=True):
        super().__init__()
        self.counts_once = counts_once
        self.module, self.power = gpt, drawn(0)
        self.register_buffer("calls", torch.tensor(2**40 + 1))
        self.register_buffer("flags", torch.arange(999) % 3 == 0)

    def forward(self, *args, **kwargs):
        losses, cache = self.module(*args, **kwargs)
        power = self.module.mesh.counted_once(self.power) if self.counts_once else self.power
        return losses * (1 + power**2), cache


def add_parameters(gpt, forgets_to_share=False):
    def gate_heads(dense, inputs):
        gate = dense.gate if forgets_to_share else gpt.mesh.shared(dense.gate, gpt.config)
        return (inputs[0].unflatten(2, (-1, 8)) * (1 + gate)).flatten(2), *inputs[1:]

    gpt.encoder.common = common = drawn(1, 32)
    if gpt.stage.is_first:
        gpt.embedding.shift = drawn(2, 32)
        gpt.embedding.register_forward_hook(lambda module, _, hidden: hidden + module.shift)
    for layer in gpt.encoder.layers:
        seed, mlp = 10 * layer.layer_number, layer.mlp
        mlp.adapter, mlp.common = nn.Linear(32, 32), common
        mlp.adapter.weight, mlp.adapter.bias = drawn(seed, 32, 32), drawn(seed + 1, 32)
        mlp.register_forward_hook(lambda module, _, hidden: module.adapter(hidden) * (1 + module.common))
        layer.input_layernorm.gain = drawn(seed + 2)
        layer.input_layernorm.register_forward_hook(lambda module, _, hidden: hidden * (1 + module.gain))
        layer.self_attention.dense.gate = drawn(seed + 3, 8)
        layer.self_attention.dense.register_forward_pre_hook(gate_heads)
    return Wrapper(gpt)


class ScaledAttention(ParallelAttention):
    """The layer calls its steps and never its `forward`, whose hooks are what ZeRO-3 gathers parameters by."""

    def __init__(self, config, layer_number, **options):
        super().__init__(config, layer_number, **options)
        self.head_scale = drawn(layer_number, config.num_attention_heads, 1)
        self.frozen_scale = drawn(layer_number, config.hidden_size).requires_grad_(False)

    def before_attention(self, hidden, context):
        query, key, value = super().before_attention(hidden * (1 + self.frozen_scale), context)
        return query * (1 + self.mesh.shared(self.head_scale, self.config)[self.local_heads]), key, value


class GainedLayer(ParallelTransformerLayer):
    def __init__(self, config, layer_number, **options):
        super().__init__(config, layer_number, **options)
        self.self_attention = ScaledAttention(config, layer_number, **options)
        self.gain = drawn(10 + layer_number, config.hidden_size)

    def after_attention(self, hidden, attended, context):
        return super().after_attention(hidden, attended, context) * (1 + self.gain)


def provided(change, **stage):
    config = core_transformer_config_from_args(megatron.get_args())
    if change == "subclasses":
        return GPTModel(config, **stage, layer_class=GainedLayer)
    gpt = GPTModel(config, **stage)
    if change == "all but a scalar frozen":
        return Wrapper(gpt.requires_grad_(False))
    if change == "counted twice":
        return Wrapper(gpt, counts_once=False)
    if change == "half frozen":  # with two stages the whole first, whose embedding is tied to the last
        for module in gpt.modules():
            if module is getattr(gpt, "embedding", None) or getattr(module, "layer_number", 3) < 3:
                module.requires_grad_(False)
    elif change == "all frozen":
        gpt.requires_grad_(False)
    elif change == "list":
        gpt.gates = nn.ModuleList(nn.Linear(2, 2) for _ in gpt.encoder.layers)
    elif change == "outside":
        gpt.shift = drawn(0, 32)
        gpt.encoder.layers[0].register_forward_pre_hook(lambda _, inputs: inputs[0] + gpt.shift)
    elif change == "unlike":
        gpt.noise = drawn(gpt.mesh.world.rank, 3)
    elif change != "none":
        return add_parameters(gpt, forgets_to_share=change == "unshared")
    return gpt


def _train(argv, change):
    from megatron.training import pretrain

    def main(_):
        provide_model = partial(provided, change)
        pretrain(example["provide_datasets"], provide_model, None, example["forward_step"], None, example["add_flags"])

    with command_line(argv) as example:
        return _pretrain(argv, main)


def _refusal(argv, change):
    with pytest.raises(UsageError) as raised:
        _train(argv, change)
    return str(raised.value)


def train(ranks, corpus, change, *flags):
    return on_ranks(ranks, _train, words(corpus, SIZES, *flags), change)[-1]


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    """The result and the folder of one process's run."""

    @cache
    def run(change, *flags):
        folder = tmp_path_factory.mktemp("alone")
        return train(1, corpus, change, *flags, f"--save {folder}"), folder

    return run


def assert_same(root, expected):
    """Buffers exactly, since they are not all floating point."""
    actual, expected = saved_tensors(root), saved_tensors(expected)
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        if not tensor.is_floating_point():
            assert torch.equal(actual[key], tensor)
            expected[key] = tensor.float()
    assert_same_tensors(root, expected)


def weights(root):
    return {name: tensor for (kind, name), tensor in saved_tensors(root).items() if kind == "weights"}


@pytest.mark.parametrize(
    ("change", "ranks", "flags"),
    [
        pytest.param("added", 4, f"{layout(2, pp=2)} {INTERLEAVED}", marks=pytest.mark.slow),
        ("added", 4, f"{layout(2, 2, 2)} {SEQUENCE} {CHUNKED}"),
        ("added", 4, f"{layout(pp=2, zero=3)} {INTERLEAVED}"),
        ("added", 4, f"{layout(2, pp=2, zero=1)} {SEQUENCE}"),
        ("subclasses", 4, layout(2, zero=3)),
        ("subclasses", 4, f"{layout(2, 2, 3)} {SEQUENCE} {CHUNKED}"),
        pytest.param("subclasses", 4, f"{layout(1, 2, 3)} --checkpoint-activations", marks=pytest.mark.slow),
        ("half frozen", 4, layout(pp=2, zero=2)),
        pytest.param("half frozen", 4, f"{layout(pp=2, zero=2)} {INTERLEAVED} --cpu-optimizer", marks=pytest.mark.slow),
        ("half frozen", 4, f"{layout(1, 2, 3, pp=2)} {CHUNKED}"),
        ("all but a scalar frozen", 4, layout(pp=2, zero=1)),
        pytest.param("all but a scalar frozen", 4, layout(2, zero=3), marks=pytest.mark.slow),
    ],
    ids=short,
)
def test_a_layout_gives_one_process_s_run_and_checkpoint(change, ranks, flags, corpus, alone, tmp_path):
    expected, folder = alone(change, SGD)
    if "--zero-stage 3" in flags:  # which would otherwise keep such small parameters whole
        options = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": options}))
        flags += f" --deepspeed_config {tmp_path}/zero.json"
    result = train(ranks, corpus, change, SGD, flags, f"--save {tmp_path}/run")
    assert_same_run(result, expected)
    assert_matches(result.column("params_norm"), expected.column("params_norm"))
    assert_same(tmp_path / "run", folder)


def test_own_parameters_train_and_are_saved_under_the_whole_models_names(alone):
    saved = weights(alone("added", SGD)[1])
    assert {name for name in saved if name.startswith("own.")} == OWN
    assert saved["own.wrapper.calls"].tolist() == [2**40 + 1]
    for name, initial in {
        "own.wrapper.power": drawn(0),
        "own.encoder.common": drawn(1, 32),
        "own.encoder.layers.3.self_attention.dense.gate": drawn(43, 8),
    }.items():
        assert 1e-5 < (saved[name] - initial).abs().max() < 0.1


def test_a_subclass_trains_its_parameters_but_not_a_frozen_one(alone):
    saved, layer = weights(alone("subclasses", SGD)[1]), "own.encoder.layers.1"
    assert torch.equal(saved[f"{layer}.self_attention.frozen_scale"], drawn(2, 32))
    assert 1e-5 < (saved[f"{layer}.self_attention.head_scale"] - drawn(2, 8, 1)).abs().max() < 0.1
    assert 1e-5 < (saved[f"{layer}.gain"] - drawn(12, 32)).abs().max() < 0.1


def test_a_model_is_not_built_or_converted_without_its_own_tensors(alone, tmp_path, capsys):
    folder, message = str(alone("added", SGD)[1]), "holds own.embedding.shift, .* call load_checkpoint"
    with pytest.raises(UsageError, match=message):
        megatron.from_pretrained(folder)
    with pytest.raises(UsageError, match=message):
        convert.main(["--input", folder, "--output", str(tmp_path), "--to", "native"])
    inspect.main([folder, "--tensors"])
    assert re.search(r"own.encoder.common +\[32\]", capsys.readouterr().out)


def test_frozen_weights_are_loaded_like_any_others(alone):
    folder = alone("half frozen", SGD)[1]
    loaded = megatron.from_pretrained(folder).encoder.layers[0].mlp.dense_4h_to_h.weight
    assert torch.equal(loaded, weights(folder)["layers.0.mlp.down.weight"])


def test_a_run_resumes_in_another_layout_with_adams_state(corpus, alone, tmp_path):
    train(4, corpus, "added", ADAM, layout(2, pp=2, zero=2), f"--save {tmp_path} --save-interval 2")
    resumed = tmp_path / "resumed"
    flags = f"--load {tmp_path} --load-tag iter_0000002 --save {resumed}"
    train(4, corpus, "added", ADAM, layout(1, 2, 3), flags)
    assert_same(resumed, alone("added", ADAM)[1])
    assert {name for kind, name in saved_tensors(resumed) if kind == "exp_avg"} >= {"own.wrapper.power"}


@pytest.mark.parametrize(
    "flags", [layout(pp=2, zero=3), pytest.param(layout(2, pp=2), marks=pytest.mark.slow)], ids=short
)
def test_frozen_weights_stay_bit_for_bit_and_new_parameters_are_announced(flags, corpus, alone, tmp_path):
    _, start = alone("none", SGD)
    flags = f"{flags} --bf16 --load {start} --finetune --save {tmp_path}"
    result = train(4, corpus, "all but a scalar frozen", ADAM, flags)
    assert "has no own.wrapper.calls, own.wrapper.flags, own.wrapper.power; the model keeps its" in result.output
    after = weights(tmp_path)
    assert all(torch.equal(after[name], tensor.bfloat16()) for name, tensor in weights(start).items())
    moved = drawn(0).item() - after["own.wrapper.power"].item()
    assert moved == pytest.approx(0.01 * (1 + 2 / 3 + 1 / 3), abs=2**-9)  # Adam's steps at a falling rate, in bf16
    assert {name for kind, name in saved_tensors(tmp_path) if kind != "weights"} == {"own.wrapper.power"}


def test_only_a_checkpoint_that_needs_it_has_format_2(alone):
    folders = [alone(change, SGD)[1] for change in ("none", "added", "half frozen")]
    assert [json.loads((latest(each) / "manifest.json").read_text())["format_version"] for each in folders] == [1, 2, 2]


@pytest.mark.parametrize(
    ("saved_by", "change", "flags", "message"),
    [
        ("added", "none", "--finetune", "holds own.embedding.shift, .* which this model has no place for"),
        ("none", "added", "", "has no own.embedding.shift, .* add --finetune"),
        ("half frozen", "none", "", "no optimizer state for layers.0.* was frozen"),
        (None, "unshared", "", r"different gradients for own.encoder.layers.0.self_attention.dense.gate.*mesh\.shared"),
        (None, "list", "", "own.gates.0.weight lies in a list with an entry for each layer"),
        (None, "all frozen", "", "every parameter of the model is frozen"),
    ],
)
def test_what_would_be_lost_or_drift_is_refused_on_all_ranks(saved_by, change, flags, message, corpus, alone):
    load = f"--load {alone(saved_by, SGD)[1]}" if saved_by else ""
    (said,) = set(on_ranks(4, _refusal, words(corpus, SIZES, SGD, layout(2, pp=2), load, flags), change))
    assert re.search(message, said)


def own_loop(argv, change, steps, dtype=torch.float32):
    from megatron.checkpointing import load_checkpoint, save_checkpoint
    from megatron.training import get_model

    with command_line(argv):
        megatron.initialize_megatron()
        (model,) = stages = get_model(partial(provided, change))
        optimizer = torch.optim.AdamW(model.to(dtype).parameters(), 0.01, eps=1e-3)
        start = load_checkpoint(stages, optimizer)
        for step in range(start, start + steps):
            ids, labels, mask, counted = (t.to(next(model.parameters()).device) for t in sample(seed=step))
            ids, labels = (Mesh.default().split(whole, dim=1) for whole in (ids, labels))
            model(ids, None, mask, labels=labels, loss_mask=counted)[0].backward()
            Mesh.default().reduce_gradients(model)
            optimizer.step()
            optimizer.zero_grad()
        save_checkpoint(start + steps, stages, optimizer)
    return {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("change", ["added", "half frozen"])
def test_a_loop_of_the_scripts_own_resumes_in_another_layout(change, corpus, tmp_path):
    def run(ranks, flags, name, steps):
        folders = f"--save {tmp_path}/{name} --load {tmp_path}/{name}"
        # A gain's gradient is one sum whose terms nearly cancel, and fp32's rounding alone reaches the bound.
        on_ranks(ranks, own_loop, words(corpus, SIZES, ADAM, flags, folders), change, steps, torch.float64)

    run(1, "", "whole", 3)
    run(4, f"{layout(2, pp=2)} {SEQUENCE}", "parts", 2)
    run(4, layout(2), "parts", 1)
    assert_same(tmp_path / "parts", tmp_path / "whole")


def warnings_of(run, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(*arguments)
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("run", [_train, partial(own_loop, steps=1)], ids=["pretrain", "own loop"])
def test_a_gradient_that_ulysses_would_count_twice_is_reported(run, corpus, tmp_path):
    argv = words(corpus, SIZES, SGD, layout(1, 2), f"--train-iters 1 --save {tmp_path}")
    said = on_ranks(4, warnings_of, run, argv, "counted twice")[0]
    assert re.search(r"same gradient for own\.wrapper\.power, .* mesh\.counted_once", said)


def refused_loop(argv, change):
    with pytest.raises(UsageError, match=r"different gradients for own\.shift; .* register it on the model's encoder"):
        own_loop(argv, change, 1)


def test_a_loop_of_the_scripts_own_refuses_a_gradient_that_may_be_whole_or_a_part(corpus):
    on_ranks(4, refused_loop, words(corpus, SIZES, ADAM, layout(pp=2)), "outside")


def test_all_ranks_start_from_the_first_ones_values(corpus, tmp_path):
    argv = words(corpus, SIZES, ADAM, layout(2, pp=2), f"--save {tmp_path}")
    assert all(torch.equal(each["noise"], drawn(0, 3)) for each in on_ranks(4, own_loop, argv, "unlike", 0))
