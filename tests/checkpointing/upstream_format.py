"""Writes Megatron-DeepSpeed's folders from logical tensors, without the product's code."""

from argparse import Namespace
from dataclasses import asdict
from itertools import product

import torch

from tests import reference


def fuse(q, k, v, layout, size):
    if layout == "concatenated":
        return {"query_key_value": torch.cat([q, k, v])}
    if layout == "by-channel":
        return {"query_key_value": torch.stack([q, k, v], 1).flatten(0, 1)}
    groups = list(zip(q.chunk(len(k) // size), k.split(size), v.split(size), strict=True))
    if layout == "separate":
        return {"query": q, "key_value": torch.cat([part for group in groups for part in group[1:]])}
    return {"query_key_value": torch.cat([part for group in groups for part in group])}


def rank_weights(config, tp, rank, layout, padded=128, splits_experts=False):
    """The embedding, each layer, the final norm and the output layer, with the keys of pipeline files."""
    w = reference.random_weights(config)

    def rows(name, dim=0):
        return w[name].chunk(tp, dim)[rank].clone()

    def words(name):
        padding = w[name].double().mean(0).to(w[name].dtype).expand(padded - len(w[name]), -1)
        return torch.cat([w[name], padding]).chunk(tp)[rank].clone()

    def whole(ours, theirs):
        return {f"{theirs}{kind}": w[f"{ours}.{kind}"] for kind in ("weight", "bias") if f"{ours}.{kind}" in w}

    def mlp(ours, theirs, is_split):
        if f"{ours}.up.weight" not in w:
            return {}
        own = rows if is_split else lambda name, dim=0: w[name]
        tensors = whole(f"{ours}.down", f"{theirs}dense_4h_to_h.")
        tensors[f"{theirs}dense_4h_to_h.weight"] = own(f"{ours}.down.weight", 1)
        for kind in ["weight", "bias"][: 1 + config.add_bias_linear]:
            parts = ["gate", "up"][not config.swiglu :]
            tensors[f"{theirs}dense_h_to_4h.{kind}"] = torch.cat([own(f"{ours}.{part}.{kind}") for part in parts])
        return tensors

    layers = []
    for at in (f"layers.{index}." for index in range(config.num_layers)):
        layer = whole(at + "attention_norm", "input_layernorm.") | whole(at + "mlp_norm", "post_attention_layernorm.")
        layer |= whole(at + "attention.output", "self_attention.dense.")
        layer["self_attention.dense.weight"] = rows(f"{at}attention.output.weight", 1)
        layer |= mlp(at + "mlp", "mlp.", True) | mlp(at + "shared_expert.mlp", "mlp.mlp.", splits_experts)
        layer |= whole(at + "mlp.router", "mlp.deepspeed_moe.gate.wg.")
        layer |= whole(at + "shared_expert.mix", "mlp.coefficient.")
        for expert in range(max(config.num_experts)):
            theirs = f"mlp.deepspeed_moe.experts.deepspeed_experts.{expert}."
            layer |= mlp(f"{at}mlp.experts.{expert}", theirs, splits_experts)
        for kind in ["weight", "bias"][: 1 + config.add_bias_linear]:
            qkv = [rows(f"{at}attention.{part}.{kind}") for part in ("query", "key", "value")]
            layer |= {f"self_attention.{key}.{kind}": t for key, t in fuse(*qkv, layout, config.kv_channels).items()}
        layers.append(layer)
    embedding = {"word_embeddings.weight": words("word_embeddings.weight")}
    embedding |= whole("position_embeddings", "position_embeddings.")
    head = {"lm_head.weight": words("output_layer.weight")} if "output_layer.weight" in w else {}
    return embedding, layers, whole("final_norm", ""), head


def nested(embedding, layers, norm, head, is_first=True, is_last=True):
    encoder = {f"layers.{index}.{key}": t for index, layer in enumerate(layers) for key, t in layer.items()}
    model = {"language_model": {"encoder": encoder}}
    if is_first:
        model["language_model"]["embedding"] = {key[:-7]: {"weight": t} for key, t in embedding.items()}
    if is_last:
        encoder |= {f"final_layernorm.{kind}": t for kind, t in norm.items()}
        if head:
            model["language_model"]["output_layer"] = {"weight": head["lm_head.weight"]}
        elif not is_first:
            model["word_embeddings_for_head"] = {"weight": embedding["word_embeddings.weight"]}
    return model


def saved_args(config, tp=1, pp=1, is_new=False, **changes):
    values = {name: value for name, value in asdict(config).items() if is_new or "fpdt" not in name}
    values |= {"tokenizer_type": "NullTokenizer", "vocab_size": config.vocab_size - 1}
    return Namespace(**values | {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp} | changes)


def write(root, config, kind="plain", layout="interleaved", tp=1, pp=1, virtual=1, version=3.0, rename=str, **args):
    """`rename` respells a layer's keys."""
    state = {"args": saved_args(config, tp, pp, **args), "iteration": 4}
    state |= {"checkpoint_version": version} if version else {}
    folder = root / ("iter_0000004" if kind == "plain" else "global_step4")

    def save(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, folder / name)

    for rank in range(tp):
        embedding, layers, norm, head = rank_weights(config, tp, rank, layout)
        layers = [{rename(key): tensor for key, tensor in layer.items()} for layer in layers]
        if args.get("sequence_parallel"):
            positions = embedding.pop("position_embeddings.weight").chunk(tp)[rank]
            embedding["position_embeddings.local_embeddings.weight"] = positions
        if kind == "engine":
            save(f"mp_rank_{rank:02d}_model_states.pt", state | {"module": nested(embedding, layers, norm, head)})
        for stage in range(pp) if kind == "plain" else ():
            count, models = len(layers) // (pp * virtual), {}
            for chunk, place in enumerate(range(stage, pp * virtual, pp)):
                own, ends = layers[place * count :][:count], (place == 0, place == pp * virtual - 1)
                models[f"model{chunk}" if virtual > 1 else "model"] = nested(embedding, own, norm, head, *ends)
            save(f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (pp > 1) + "/model_optim_rng.pt", state | models)
        if kind.endswith("pipeline"):
            gap = [{}] * (kind == "old pipeline")
            for number, content in enumerate([embedding, *gap, *layers, *gap, norm, head], 1):
                if content:
                    save(f"layer_{number:02d}-model_{rank:02d}-model_states.pt", content)
            for stage in range(pp):
                save(f"mp_rank_{stage * tp + rank:02d}_model_states.pt", state | {"module": None})
    (root / "latest_checkpointed_iteration.txt").write_text("4")
    if kind != "plain":
        (root / "latest").write_text("global_step4")
    return folder


def write_experts(root, config, tp=1, pp=None, splits=False, by_layer=True, without=(), **args):
    """DeepSpeed's engine, or with `pp` its pipeline. Whole experts are spread over the TP ranks, as EP does there."""
    folder, files = root / "global_step4", {}
    saved = saved_args(config, tp, pp or 1, enable_expert_tensor_parallelism=splits, **args)
    saved = Namespace(**{name: value for name, value in vars(saved).items() if name not in without})
    for rank, stage in product(range(tp), range(pp or 1)):
        embedding, layers, norm, head = rank_weights(config, tp, rank, "interleaved", splits_experts=splits)
        ending, count = f"mp_rank_{stage * tp + rank:02d}_model_states.pt", len(layers) // (pp or 1)
        own = range(stage * count, (stage + 1) * count)
        for number, index in enumerate(index for index in own if reference.expert_count(config, index)):
            for key in [key for key in layers[index] if ".experts." in key]:
                expert, tensor = int(key.split(".")[4]), layers[index].pop(key)
                if splits or expert * tp // reference.expert_count(config, index) == rank:
                    name = f"layer_{number}_" * by_layer + f"expert_{expert}_{ending}"
                    prefix = f"{index + 2}." if pp else f"language_model.encoder.layers.{index}."
                    files.setdefault(name, {})[prefix + key] = tensor
        module = nested(embedding, layers, norm, head)
        if pp:
            modules = {index + 2: layers[index] for index in own}
            if stage == 0 or not head:
                modules[1 if head else "tied_modules.embed"] = embedding
            if stage == pp - 1:
                modules |= {len(layers) + 3: norm, len(layers) + 4: head}
            module = {f"{name}.{key}": t for name, tensors in modules.items() for key, t in tensors.items()}
        files[ending] = {"args": saved, "iteration": 4, "checkpoint_version": 3.0, "module": module}
    folder.mkdir(parents=True)
    for name, content in files.items():
        torch.save(content, folder / name)
    (root / "latest").write_text(folder.name)
    return folder
