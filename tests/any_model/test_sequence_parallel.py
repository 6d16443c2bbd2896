"""`init_sequence_parallel` against the same transformers model in one process."""

import copy
from unittest import mock

import pytest
import torch

import megatron
from megatron.errors import UsageError
from megatron.parallel import collectives
from megatron.parallel.mesh import Mesh
from tests.any_model.models import DEVICE, assert_same_gradients, batch_of, tiny
from tests.ranks import on_ranks


def compare_logits(family, sp, cp):
    mesh, reference = Mesh(sp=sp, cp=cp), tiny(family)
    model = copy.deepcopy(megatron.init_sequence_parallel(copy.deepcopy(reference), mesh))
    ids = batch_of("plain")["input_ids"]
    for kept in (0, 1, 12, 50, torch.tensor([17, -19, 5, 5], device=DEVICE)):
        results = []
        for each in (model, reference):
            each.zero_grad()
            logits = each(inputs_embeds=each.get_input_embeddings()(ids), logits_to_keep=kept).logits
            logits.logsumexp(2).mean().backward()
            results.append(logits)
        mesh.reduce_gradients(model)
        torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)
        assert_same_gradients(model, reference)
    with torch.inference_mode():
        torch.testing.assert_close(model.eval()(ids).logits, reference.eval()(ids).logits, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(("family", "sp", "cp"), [("gemma2", 2, 1), ("llama", 1, 2)])
def test_a_copy_s_logits_and_their_gradients_are_one_process_s(family, sp, cp):
    on_ranks(2, compare_logits, family, sp, cp)


def gather_the_last_logits():
    model = megatron.init_sequence_parallel(tiny("granite"), Mesh(cp=2))
    with mock.patch.object(collectives, "join", wraps=collectives.join) as join:
        model(batch_of("plain")["input_ids"], logits_to_keep=3)
    return len(join.call_args.args[0])


def test_only_the_logits_to_keep_are_sent():
    assert sum(on_ranks(2, gather_the_last_logits)) == 3


class RareExpert(torch.nn.Linear):
    """Runs only for one word, as an expert that is a module of its own runs only for the tokens routed to it."""

    def add_to(self, embedding, inputs, hidden):
        chosen = inputs[0] == 0
        return hidden.index_put((chosen,), self(hidden[chosen])) if chosen.any() else hidden


def use_an_expert_on_one_rank():
    mesh, reference, batch = Mesh(sp=2), tiny("granite"), batch_of("plain")
    reference.model.expert, reference.model.unused = RareExpert(48, 48).to(DEVICE), RareExpert(48, 48).to(DEVICE)
    reference.get_input_embeddings().register_forward_hook(reference.model.expert.add_to)
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), mesh)
    batch["input_ids"][0, 3] = 0
    for each in (model, reference):
        each(**batch).loss.backward()
    mesh.reduce_gradients(model)
    assert model.model.expert.bias.grad.any()
    assert_same_gradients(model, reference)


def test_a_weight_that_one_rank_uses_gets_its_gradient_on_all():
    on_ranks(2, use_an_expert_on_one_rank)


def recompute_with_dropout(sp, cp, reentrant):
    mesh = Mesh(sp=sp, cp=cp)
    settings = {"attention_dropout": 0.3, "sliding_window": 5}
    plain, recomputed = (megatron.init_sequence_parallel(tiny("gemma2", **settings), mesh) for _ in range(2))
    recomputed.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    for model in (plain, recomputed):
        torch.manual_seed(1)
        (model(**batch_of("packed")).loss + model(**batch_of("padded")).loss).backward()
    assert_same_gradients(recomputed, plain)
    assert plain(**batch_of("plain")).loss != plain(**batch_of("plain")).loss


@pytest.mark.parametrize(("sp", "cp", "reentrant"), [(2, 1, True), (1, 2, False)])
def test_recomputation_finds_the_masks_and_the_dropout_of_its_own_call(sp, cp, reentrant):
    on_ranks(2, recompute_with_dropout, sp, cp, reentrant)


def misuse():
    with pytest.raises(UsageError, match="tp=2"):
        megatron.init_sequence_parallel(tiny("granite"), Mesh(tp=2))
    with pytest.raises(UsageError, match="ep=2"):
        megatron.init_sequence_parallel(tiny("granite"), Mesh(sp=2, ep=2))
    mesh = Mesh(sp=2)
    with pytest.raises(UsageError, match="too few for sp=2"):
        megatron.init_sequence_parallel(tiny("granite", num_attention_heads=1, num_key_value_heads=1), mesh)
    model, batch = megatron.init_sequence_parallel(tiny("granite"), mesh), batch_of("plain")
    for message, call in {
        "different batches": lambda: model(**batch_of("plain", seed=mesh.sp_rank)),
        "got different": lambda: model(inputs_embeds=torch.full((2, 19, 48), float(mesh.sp_rank), device=DEVICE)),
        "use_cache": lambda: model(**batch, use_cache=True),
        "cannot generate": lambda: model.generate(batch["input_ids"]),
        "attention_mask of shape": lambda: model(**batch, attention_mask=torch.ones(2, 1, 19, 19)),
        "not a part of it": lambda: model.model(batch["input_ids"]),
        "already": lambda: megatron.init_sequence_parallel(model, mesh),
    }.items():
        with pytest.raises(UsageError, match=message):
            call()


def test_misuse_is_refused_on_all_ranks():
    on_ranks(2, misuse)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gemma2", {"attn_logit_softcapping": 50.0}, "soft cap"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("mixtral", {"output_router_logits": True}, "balance loss"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "convolution"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_and_left_as_it_was(family, settings, reason):
    model, ids = tiny(family, **settings).eval(), batch_of("plain")["input_ids"]
    model.set_attn_implementation("eager")
    before = model(ids).logits
    with pytest.raises(UsageError, match=f"{type(model).__name__}.*{reason}"):
        megatron.init_sequence_parallel(model, Mesh.single())
    assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize(
    "change",
    [
        lambda hidden: hidden + 0.1 * hidden.roll(1, 1),
        lambda hidden: hidden - hidden.mean(1, keepdim=True),
        lambda hidden: hidden * (1 + torch.arange(hidden.size(1), device=DEVICE)[:, None] // 8192),
    ],
    ids=["token shift", "pooling", "far positions"],
)
def test_mixing_that_no_list_names_is_refused(change):
    model = tiny("granite")
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: change(output))
    with pytest.raises(UsageError, match="mixes tokens outside attention"):
        megatron.init_sequence_parallel(model, Mesh.single())


def test_half_precision_is_not_mistaken_for_mixing():
    reference, batch = tiny("mixtral", initializer_range=0.05).bfloat16(), batch_of("packed")
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), Mesh.single())
    torch.testing.assert_close(model(**batch).loss, reference(**batch, use_cache=False).loss, atol=0.02, rtol=0)
