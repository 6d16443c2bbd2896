import copy
import enum
from dataclasses import replace

import pytest
import torch

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.kernels.elementwise import rotate
from megatron.model import GPTModel, ParallelAttention, ParallelTransformer, ParallelTransformerLayer
from megatron.model.rotary import rotation_at
from megatron.parallel.slices import parameter_layouts
from tests import reference
from tests.models import GPT, LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample, with_heads

FULL = {"recompute_granularity": "full"}
VARIANTS = {
    "gpt": GPT,
    "llama": LLAMA,
    "exact gelu": replace(GPT, bias_gelu_fusion=False),
    "no biases": replace(GPT, add_bias_linear=False),
    "no positions": replace(GPT, add_position_embedding=False),
    "biased swiglu": replace(GPT, swiglu=True, untie_embeddings_and_output_weights=True),
    "partial rotary": with_heads(8, 2, rotary_percent=0.5, rope_theta=500000),
    "one k/v head": with_heads(8, 1),
    "selective": replace(LLAMA, recompute_granularity="selective"),
    "uniform": replace(GPT, num_layers=3, **FULL, recompute_method="uniform", recompute_num_layers=2),
    "block": replace(LLAMA, **FULL, recompute_method="block"),
}


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_logits_losses_and_gradients_match_the_reference(config, device):
    model, weights = build(config), expected_weights(config)
    ids, labels, segments, loss_mask = sample()
    logits, _ = reference.gpt(config, weights, ids, segments)
    losses = reference.token_losses(logits, labels)
    mean = (losses * loss_mask).sum() / loss_mask.sum()
    (logits.sin().mean() + losses.square().mean() + mean).backward()

    calls = [{}, {"labels": labels}, {"labels": labels, "loss_mask": loss_mask}]
    ours = [model(ids, None, segments, **call) for call in calls]
    for (actual, extra), expected in zip(ours, (logits, losses, mean), strict=True):
        assert_matches(actual, expected)
        assert extra == ()
    (ours[0][0].sin().mean() + ours[1][0].square().mean() + ours[2][0]).backward()
    assert_gradients_match(model, weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["config", "autocast"])
def test_half_precision_errs_at_most_twice_as_much_as_the_plain_model(dtype, how, device):
    ids, labels, segments, loss_mask = sample()

    def plain(precision):
        weights = {name: w.to(precision).detach().requires_grad_() for name, w in expected_weights(GPT).items()}
        logits, _ = reference.gpt(GPT, weights, ids, segments)
        ((reference.token_losses(logits.double(), labels) * loss_mask).sum() / loss_mask.sum()).backward()
        return logits, weights["position_embeddings.weight"].grad

    model = build(replace(GPT, fp16=dtype == torch.float16, bf16=dtype == torch.bfloat16) if how == "config" else GPT)
    with torch.autocast(device.type, dtype, enabled=how == "autocast"):
        logits, _ = model(ids, None, segments)
        loss, _ = model(ids, None, segments, labels=labels, loss_mask=loss_mask)
    loss.backward()
    assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
    ours = logits, model.embedding.position_embeddings.weight.grad
    for mine, theirs, right in zip(ours, plain(dtype), plain(torch.float64), strict=True):
        assert (mine - right).abs().max() <= 2 * (theirs - right).abs().max()


def test_rotary_angles_stay_in_fp32_in_a_bf16_model():
    config = replace(LLAMA, bf16=True)
    positions, heads = torch.tensor([[256, 257, 32766, 32767]]), torch.randn(4, 1, 2, 8).bfloat16()
    rotation = rotation_at(positions, config)
    assert torch.equal(rotate(heads, *rotation), rotate(heads.float(), *rotation).bfloat16())
    assert_matches(rotation.cos[:, 0, 0, 0], positions[0].double().cos())
    assert not list(GPTModel(config).buffers())


@pytest.mark.parametrize("kind", [ParallelTransformer, ParallelTransformerLayer, ParallelAttention])
@pytest.mark.parametrize("config", [GPT, LLAMA], ids=["gpt", "llama"])
def test_a_module_gives_the_same_pair_for_any_input_strides(kind, config):
    module = build(config, kind=kind)
    hidden = torch.randn(64, 2, 7).permute(2, 1, 0)[..., ::2]
    output, extra = module(hidden)
    assert extra == ()
    assert_matches(output, module(hidden.contiguous())[0], 1e-6)


def test_the_stack_follows_position_ids_and_upstreams_rotary_table():
    stack, weights = build(LLAMA, kind=ParallelTransformer), expected_weights(LLAMA)
    hidden, positions = torch.randn(6, 2, 32), torch.randint(20, (2, 6))
    expected, _ = reference.transformer(LLAMA, weights, hidden.double(), reference.visibility(6, 6), positions)
    assert_matches(stack(hidden, position_ids=positions)[0], expected)

    other = build(replace(LLAMA, rope_theta=3.0), kind=ParallelTransformer)
    angles = (torch.arange(20.0)[:, None] * 10000.0 ** (-torch.arange(4) / 4)).repeat(1, 2)[:, None, None]
    for table in (angles, (angles.cos(), angles.sin())):
        assert_matches(other(hidden, rotary_pos_emb=table, position_ids=positions)[0], expected)


def gradients_and_saved_bytes(config):
    model, saved = build(config), {}
    ids, labels, segments, loss_mask = sample()

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(5)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss, _ = model(ids, None, segments, labels=labels, loss_mask=loss_mask)
    loss.backward()
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return [p.grad for p in model.parameters()], sum(size for at, size in saved.items() if at not in weights)


def test_recomputation_replays_dropout_and_saves_memory(device):
    noisy = replace(LLAMA, attention_dropout=0.3, hidden_dropout=0.3)
    runs = [gradients_and_saved_bytes(replace(noisy, recompute_granularity=g)) for g in (None, "selective", "full")]
    for grads, _ in runs[1:]:
        assert all(map(torch.equal, grads, runs[0][0]))
    assert runs[0][1] > runs[1][1] > 2 * runs[2][1]
    assert not torch.equal(runs[0][0][0], gradients_and_saved_bytes(LLAMA)[0][0])


@pytest.mark.parametrize("field", ["attention_dropout", "hidden_dropout"])
def test_dropout_differs_between_calls_and_is_off_in_evaluation(field):
    model, ids = build(replace(GPT, **{field: 0.2})), sample()[0]
    assert not torch.equal(model(ids)[0], model(ids)[0])
    assert torch.equal(model.eval()(ids)[0], build(GPT)(ids)[0])


def test_initial_weights_have_upstreams_scales():
    model = GPTModel(replace(GPT, hidden_size=256, vocab_size=600, init_method_std=0.1))
    for parameter, layout in parameter_layouts(model):
        for part, values in layout.views(parameter.detach()):
            if values.dim() == 1:
                assert (values == part.name.endswith("norm.weight")).all()
            else:
                is_output = part.name.endswith(("attention.output.weight", "down.weight"))
                assert values.std() == pytest.approx(0.05 if is_output else 0.1, rel=0.05)
                assert len(values.unique(dim=0)) == len(values)


def test_a_deep_copy_keeps_the_tie_and_the_layouts():
    model = copy.deepcopy(build(GPT))
    assert model.output_layer.weight is model.embedding.word_embeddings.weight
    assert [id(parameter) for parameter, _ in parameter_layouts(model)] == list(map(id, model.parameters()))


def test_a_batch_with_no_targets_has_zero_loss_and_gradients():
    model = build(GPT)
    ids, labels, _, loss_mask = sample()
    loss, _ = model(ids, labels=labels, loss_mask=loss_mask * 0)
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_upstreams_arguments_are_accepted_where_they_ask_for_nothing():
    names = enum.Enum("names", "encoder_or_decoder encoder causal decoder")
    stack = ParallelTransformer(GPT, names.encoder_or_decoder, names.encoder, names.causal, True, True, True, 0.0, [1])
    hidden, moe_losses = stack(torch.zeros(3, 1, 32), None, None, None, None, None, None, None, None)
    assert (hidden.shape, moe_losses) == ((3, 1, 32), ())
    with pytest.raises(UsageError, match="layer_type"):
        ParallelTransformer(GPT, layer_type=names.decoder)
    with pytest.raises(UsageError, match="encoder_output"):
        stack(hidden, encoder_output=hidden)


IDS = torch.zeros(2, 4, dtype=torch.long)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"input_ids": IDS + 101}, "hold 101, .* 101 words"),
        ({"input_ids": IDS.float()}, "whole numbers"),
        ({"input_ids": IDS[0]}, r"not \[b, s\]"),
        ({"labels": IDS + 102}, "labels hold 102"),
        ({"labels": IDS.T}, r"labels has shape \[4, 2\]"),
        ({"loss_mask": IDS}, "needs labels"),
        ({"labels": IDS, "loss_mask": IDS[:, :3]}, r"\[2, 3\], not \[2, 4\]"),
        ({"position_ids": IDS + 32}, "--max-position-embeddings is 32"),
        ({"position_ids": IDS[:, :3]}, "position_ids has shape"),
        ({"attention_mask": IDS[:, :3]}, r"must be \[2, 4\]"),
        ({"attention_mask": IDS - 1e4}, "additive mask is 4-D"),
        ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.long)}, "boolean"),
        ({"attention_mask": torch.ones(1, 1, 4, 4, requires_grad=True)}, "detach"),
        ({"layer_past": [(IDS, IDS)]}, "1 entries, but the model has 2"),
        ({"layer_past": [torch.zeros(2, 3, 1, 8, 8)] * 2}, r"\[3, 1, 8, 8\], not \[3, 2, 8, 8\]"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(UsageError, match=message):
        build(GPT)(**{"input_ids": IDS, **call})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_attention_heads": 7}, "--hidden-size 64 is not a multiple of --num-attention-heads 7"),
        ({"num_key_value_heads": 3}, "--num-key-value-heads 3"),
        ({"num_layers": 0}, "--num-layers must be a positive"),
        ({"hidden_dropout": 1.0}, "--hidden-dropout"),
        ({"normalization": "batch"}, "--normalization must be one of layernorm, rmsnorm, not 'batch'"),
        ({"use_rotary_position_embeddings": True, "rotary_percent": 0.4}, "even number"),
    ],
)
def test_a_bad_config_is_refused_with_its_values(fields, message):
    with pytest.raises(UsageError, match=message):
        ModelConfig(**{"num_layers": 1, "hidden_size": 64, "num_attention_heads": 8, **fields})


def test_a_replica_that_lists_no_parameters_runs_as_under_data_parallel(monkeypatch):
    model, (ids, *_) = build(LLAMA), sample()
    expected, _ = model(ids)
    monkeypatch.setattr(model, "parameters", lambda: iter(()))
    assert torch.equal(model(ids)[0], expected)
