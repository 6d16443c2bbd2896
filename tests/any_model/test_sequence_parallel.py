"""`init_sequence_parallel` against the same transformers model in one process."""

import copy

import pytest
import torch
import transformers

import megatron
from megatron.errors import UsageError
from megatron.parallel.mesh import Mesh
from tests.ranks import on_ranks

SIZES = {"vocab_size": 64, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6, "pad_token_id": 0}
GATED = {"intermediate_size": 40, "num_key_value_heads": 3, "head_dim": 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
FAMILIES = {
    "llama": GATED | {"max_position_embeddings": 12, "rope_parameters": DYNAMIC},
    "gemma2": GATED | {"sliding_window": 5, "attn_logit_softcapping": None, "final_logit_softcapping": 2.0},
    "granite": GATED | {"attention_multiplier": 0.7, "logits_scaling": 3.0},
    "mixtral": GATED | {"num_local_experts": 4},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tiny(family, **settings):
    torch.manual_seed(0)
    settings = SIZES | FAMILIES.get(family, GATED) | {"initializer_range": 0.2} | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()


def batch_of(kind, seed=0):
    length = 2 if kind == "short" else 19
    ids = torch.randint(1, 64, (2, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    batch, places = {"input_ids": ids, "labels": ids.clone()}, torch.arange(length, device=DEVICE)
    if kind == "padded":
        batch["attention_mask"] = torch.stack([places >= 7, places < 15]).long()
        batch["labels"][0, :8] = -100
    if kind == "packed":
        batch["position_ids"] = torch.stack([places % 14, places % 4])
    if kind == "prompt":
        batch["labels"][:, :-2] = -100
        batch["num_items_in_batch"] = 7
    return batch


def assert_same_gradients(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-5, rtol=1e-4, msg=lambda text: f"{name}: {text}")  # noqa: B023


def compare_with_one_process(family, sp, cp):
    mesh, reference = Mesh(sp=sp, cp=cp), tiny(family)
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), mesh)
    assert model.state_dict().keys() == reference.state_dict().keys()
    for kind in ("plain", "padded", "packed", "prompt", "short"):
        batches = [batch_of(kind, seed) for seed in range(mesh.dp)]
        losses = [reference(**batch, use_cache=False).loss for batch in batches]
        (sum(losses) / mesh.dp).backward()
        loss = model(**batches[mesh.dp_rank]).loss
        loss.backward()
        mesh.reduce_gradients(model)
        torch.testing.assert_close(loss, losses[mesh.dp_rank])
        assert_same_gradients(model, reference)
        model.zero_grad()
        reference.zero_grad()
    ids = batch_of("plain")["input_ids"]
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("sp", "cp"), [(2, 1), (1, 2)])
def test_loss_gradients_and_logits_are_one_process_s(family, sp, cp):
    on_ranks(2, compare_with_one_process, family, sp, cp)


@pytest.mark.parametrize(("family", "sp", "cp"), [("gemma2", 2, 2), ("llama", 1, 2)])
def test_ulysses_context_and_data_parallelism_combine(family, sp, cp):
    on_ranks(4, compare_with_one_process, family, sp, cp)


def recompute_with_dropout(sp, cp, reentrant):
    mesh = Mesh(sp=sp, cp=cp)
    plain, recomputed = (megatron.init_sequence_parallel(tiny("gemma2", attention_dropout=0.3), mesh) for _ in range(2))
    recomputed.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    for model in (plain, recomputed):
        torch.manual_seed(1)
        (model(**batch_of("packed")).loss + model(**batch_of("padded")).loss).backward()
    assert_same_gradients(recomputed, plain)
    assert plain(**batch_of("plain")).loss != plain(**batch_of("plain")).loss


@pytest.mark.parametrize(("sp", "cp", "reentrant"), [(2, 1, True), (1, 2, False)])
def test_recomputation_finds_the_masks_and_the_dropout_of_its_own_call(sp, cp, reentrant):
    on_ranks(2, recompute_with_dropout, sp, cp, reentrant)


def step_under_deepspeed(stage, sp, cp, partitions=True):
    import deepspeed

    from megatron.training.zero import connect, forget_mpu, gathered, mpu

    mesh, reference = Mesh(sp=sp, cp=cp), tiny("granite")
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), mesh)
    zero = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "gradient_clipping": 0.0}
    config["zero_allow_untested_optimizer"] = True
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    connect()
    if stage == 3 and partitions:
        deepspeed.zero.Init(model, mesh.replica_group.handle, config_dict_or_path=config, mpu=mpu(mesh))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu(mesh))
    engine.backward(engine(**batch_of("padded")).loss)
    engine.step()
    reference(**batch_of("padded")).loss.backward()
    with gathered(model.parameters()):
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.data, theirs.data - theirs.grad, atol=2e-5, rtol=1e-4)
    engine.destroy()
    forget_mpu()


@pytest.mark.parametrize(("stage", "sp", "cp"), [(0, 2, 1), (1, 1, 2), (2, 2, 1), (3, 1, 2)])
def test_a_step_under_deepspeed_is_one_process_s(stage, sp, cp):
    on_ranks(2, step_under_deepspeed, stage, sp, cp)


def forget_to_partition():
    from megatron.training.zero import forget_mpu

    with pytest.raises(UsageError, match="ZeRO stage 3 must partition"):
        step_under_deepspeed(3, 2, 1, partitions=False)
    forget_mpu()


def test_zero_3_over_too_few_ranks_is_refused():
    on_ranks(2, forget_to_partition)


def train_with_trainer(folder):
    import os
    from unittest import mock

    import peft

    mesh = Mesh(cp=2)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(tiny("granite"), lora)
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), mesh)
    batches = [batch_of("padded", seed) for seed in range(2)]
    whole = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    rows = [{name: tensor[row].cpu() for name, tensor in whole.items()} for row in range(4)]
    settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1"):
        arguments = transformers.TrainingArguments(folder, use_cpu=DEVICE == "cpu", logging_steps=1, **settings)
        trainer = megatron.SequenceParallelTrainer(model, arguments, train_dataset=rows)
        evaluated, trained = trainer.evaluate(rows)["eval_loss"], trainer.train().training_loss
    loss = reference(**whole).loss
    loss.backward()
    assert (evaluated, trained) == pytest.approx((loss.item(), loss.item()), rel=1e-5)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        expected = theirs.data - theirs.grad if theirs.requires_grad else theirs.data
        torch.testing.assert_close(ours.data, expected, atol=2e-5, rtol=1e-4)


def test_a_step_of_the_trainer_with_peft_is_one_process_s(tmp_path):
    pytest.importorskip("peft")
    on_ranks(2, train_with_trainer, str(tmp_path))


def misuse():
    with pytest.raises(UsageError, match="tp=2"):
        megatron.init_sequence_parallel(tiny("granite"), Mesh(tp=2))
    mesh = Mesh(sp=2)
    with pytest.raises(UsageError, match="too few for sp=2"):
        megatron.init_sequence_parallel(tiny("granite", num_attention_heads=1, num_key_value_heads=1), mesh)
    model, batch = megatron.init_sequence_parallel(tiny("granite"), mesh), batch_of("plain")
    for message, call in {
        "different batches": lambda: model(**batch_of("plain", seed=mesh.sp_rank)),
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
