"""Adapters on some layers only, and with dropout. tests/features.py pairs those on all layers with every feature."""

from dataclasses import replace

import pytest
import torch

from megatron.cli import verify
from megatron.model import GPTModel
from megatron.parallel import Mesh
from tests import reference
from tests.checkpointing.sources import make_hf
from tests.model.test_compile import assert_same_steps, counted_graphs
from tests.models import LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample
from tests.ranks import on_ranks
from tests.training.runs import ADAM, FPDT, MODELS, SEQUENCE, assert_same_run, layout, pretrain

ADAPTED = replace(LLAMA, lora_rank=3, lora_alpha=5.0)


def compare_with_reference(tp, changes):
    config = replace(ADAPTED, **changes)
    model, weights = build(config, Mesh(tp=tp)), expected_weights(config)
    ids, labels, segments, _ = sample()
    losses = model(ids, attention_mask=segments, labels=labels)[0]
    expected = reference.token_losses(reference.gpt(config, weights, ids, segments)[0], labels)
    losses[segments != 0].sum().backward()
    expected[segments != 0].sum().backward()
    assert_matches(losses[segments != 0], expected[segments != 0])
    assert_gradients_match(model, weights)


@pytest.mark.parametrize(
    ("tp", "changes"),
    [
        (1, {"lora_targets": ("down_proj",), "recompute_granularity": "full"}),
        (1, {"lora_targets": ("q_proj", "v_proj", "up_proj")}),
        (2, {"lora_targets": ("qkv_proj", "gate_up_proj", "o_proj"), "sequence_parallel": True}),
        # The second rank reads the first one's K/V head, and so has no row of this adapter.
        (2, {"lora_targets": ("v_proj",), "num_key_value_heads": 1}),
    ],
    ids=str,
)
def test_adapters_on_some_layers_have_the_references_gradients(tp, changes):
    on_ranks(tp, compare_with_reference, tp, changes)


def test_dropout_acts_on_the_adapters_input_alone_and_only_in_training():
    config = replace(ADAPTED, lora_dropout=0.25, lora_targets=("o_proj",))
    ids, seen = sample()[0], {}
    model = build(config)
    assert_matches(model.eval()(ids)[0], reference.gpt(config, expected_weights(config), ids)[0])

    dense = model.encoder.layers[0].self_attention.dense
    dense.adapter.register_forward_hook(lambda _, inputs, output: seen.update(inputs=inputs, update=output))
    dense.register_forward_hook(lambda _, inputs, output: seen.update(output=output))
    model.train()(ids)
    features, _, dropouts = seen["inputs"]
    kept = dropouts["attention output"](torch.ones_like(features)) != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.05)
    update = (features * kept / 0.75) @ dense.adapter.lora_A.T @ dense.adapter.lora_B.T * 5 / 3
    assert_matches(seen["output"], features @ dense.weight.T + update)


def gradients_with_dropout(changes):
    model = build(replace(ADAPTED, lora_dropout=0.3, **changes), Mesh(tp=2))
    ids, labels, _, _ = sample()
    model(ids, labels=labels, dropout_seed=5)[0].sum().backward()
    return {name: each.grad.cpu() for name, each in model.named_parameters() if each.requires_grad}


def test_under_dropout_tp_ranks_agree_and_recomputation_draws_the_same_masks():
    first, second = on_ranks(2, gradients_with_dropout, {})
    recomputed, _ = on_ranks(2, gradients_with_dropout, {"recompute_granularity": "full"})
    for name, grad in first.items():
        assert_matches(recomputed[name], grad, name=name)
        if name.endswith(("query_key_value.adapter.lora_A", "dense.adapter.lora_B")):
            assert torch.equal(second[name], grad), name


def test_a_is_uniform_as_in_peft_and_b_is_zero():
    model = GPTModel(replace(ADAPTED, lora_rank=64), mesh=Mesh.single())
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert len(trained) == 2 * 4 * 2
    for name, factor in trained.items():
        theirs = torch.nn.init.kaiming_uniform_(torch.empty(factor.shape), a=5**0.5) * name.endswith("lora_A")
        assert factor.abs().max().item() == pytest.approx(theirs.abs().max().item(), rel=0.01)
        assert factor.std().item() == pytest.approx(theirs.std().item(), rel=0.1)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (4, f"{layout(2, 2, 3)} {SEQUENCE} {FPDT}"),
        (4, f"{layout(2, 1, 2, pp=2)} --checkpoint-activations"),
    ],
    ids=["tp2 sp2 zero3 fpdt", "tp2 pp2 zero2 recomputed"],
)
def test_an_adapter_on_a_loaded_model_starts_alike_in_every_layout(ranks, flags, corpus, tmp_path):
    model = MODELS["gpt"], "--num-key-value-heads 1", ADAM
    pretrain(1, corpus, *model, f"--save {tmp_path} --exit-interval 1")
    start = *model, f"--load {tmp_path} --finetune --lora-rank 2 --lora-targets v_proj c_fc"
    assert_same_run(pretrain(ranks, corpus, *start, flags), pretrain(1, corpus, *start))


def compare_compiled(tp):
    config = replace(ADAPTED, lora_dropout=0.2, lora_targets=("q_proj", "v_proj", "gate_up_proj", "down_proj"))
    with counted_graphs() as graphs:
        assert_same_steps(replace(config, sequence_parallel=True), Mesh(tp=tp))
    return len(graphs)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_compiled_layers_draw_the_same_masks_in_one_graph_for_the_first_layer_and_one_for_the_others(tp):
    assert on_ranks(tp, compare_compiled, tp) == [2] * tp


@pytest.mark.slow
def test_verify_compares_the_adapters_of_a_loaded_model(tmp_path, capsys):
    make_hf(tmp_path, "gpt2")
    flags = f"--load {tmp_path} --finetune --seq-length 15 --micro-batch-size 2 --lora-rank 2 --lora-dropout 0.1"
    verify.main(f"{flags} {layout(tp=2)}".split())
    output = capsys.readouterr().out
    assert "\nMATCH" in output
    assert "layers.0.attention.query_key_value.lora_A" in output
