"""What only models with experts have. The tests of all families run on them too."""

import copy
from dataclasses import replace

import pytest
import torch

import megatron
from megatron.errors import UsageError
from megatron.inference import Generator
from megatron.parallel import Mesh
from tests.checkpointing.sources import assert_identical, load_hf, make_hf
from tests.checkpointing.test_architecture_fields import save_random
from tests.inference.models import DEVICE, make, prompts
from tests.inference.test_command import run
from tests.models import LLAMA, assert_matches, build
from tests.ranks import on_ranks

EXPERTS = replace(LLAMA, num_experts=4, expert_interval=1, topk=2)
DROPPING = replace(EXPERTS, moe_token_dropping=True, moe_eval_capacity_factor=0.2, moe_min_capacity=0)


@pytest.mark.parametrize("variant", ["mixtral", "qwen2-moe"])
def test_an_injected_model_keeps_its_state_dict_and_saves(variant, tmp_path):
    peer, other = make(variant), make(variant, seed=1)
    model = megatron.init_inference(copy.deepcopy(peer)).module
    assert_identical(model.state_dict(), peer.state_dict())
    model.load_state_dict(other.state_dict())
    model.save_pretrained(tmp_path)
    assert_identical(load_hf(tmp_path).to(DEVICE).state_dict(), other.state_dict())


def test_router_logits_are_refused_whether_the_call_or_the_config_asks():
    model, inputs = megatron.init_inference(make("mixtral")), prompts()
    with pytest.raises(UsageError, match="output_router_logits is not supported"):
        model(**inputs, output_router_logits=True)
    model.config.output_router_logits = True
    for call in (model, model.generate):
        with pytest.raises(UsageError, match=r"output_router_logits .* False in model\.config"):
            call(**inputs)
    assert model(**inputs, output_router_logits=False).router_logits is None


def test_padding_takes_no_room_from_a_prompt_in_experts_with_a_capacity():
    generator = Generator(build(DROPPING, Mesh.single()).to(DEVICE))
    ids, mask = prompts((9,)).values()
    padded = [torch.nn.functional.pad(each, (7, 0)) for each in (ids, mask)]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    plain, left = (generator.generate(i, attention_mask=m, **options).logits for i, m in ((ids, mask), padded))
    assert_matches(torch.stack(left), torch.stack(plain))


def test_the_command_follows_the_routing_flags(tmp_path):
    texts = []
    for name, config in (("dropping", DROPPING), ("whole", EXPERTS)):
        torch.manual_seed(0)
        save_random(tmp_path / name, config)
    words = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 100, "--greedy", "--max-new-tokens", 8]
    words += ["--prompt", "1 2 3 4 5 6 7 8 9", "--prompt", "9 8 7 6 5 4 3"]
    for name, *flags in (["dropping"], ["dropping", "--disable-moe-token-dropping"], ["whole"]):
        texts.append(run(*words, "--load", tmp_path / name, *flags))
    assert texts[0] != texts[1] == texts[2]


@pytest.mark.parametrize("name", ["context", "ds-sequence", "pipeline-model", "moe-expert"])
def test_the_command_refuses_a_layout_for_training_before_it_asks_for_processes(name, tmp_path):
    make_hf(tmp_path, "mixtral")
    with pytest.raises(UsageError, match=f"split by TP alone; leave out --{name}-parallel-size"):
        run("--load", tmp_path, "--prompt", "1", f"--{name}-parallel-size", 2)


def test_the_expert_parallel_size_has_no_effect_on_a_dense_model(tmp_path):
    make_hf(tmp_path)
    words = ["--load", tmp_path, "--tokenizer-type", "NullTokenizer", "--vocab-size", 100, "--max-new-tokens", 2]
    assert run(*words, "--prompt", "1", "--moe-expert-parallel-size", 2) == run(*words, "--prompt", "1")


def refuses_expert_parallelism():
    with pytest.raises(UsageError, match="without expert parallelism"):
        Generator(build(EXPERTS, Mesh(ep=2)))


def test_a_generator_refuses_expert_parallelism():
    on_ranks(2, refuses_expert_parallelism)
