"""The less common things that transformers' `generate` does with a model."""

import copy

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers

import megatron
from megatron.inference.generator import Generator
from tests.inference.models import ONE_LAYER, make, prompts
from tests.inference.test_hybrid import start
from tests.ranks import on_ranks


def letters(extra="abcdef", step=1):
    """101 words."""
    words = [*map(chr, range(33, 127)), *(f"<{name}>" for name in extra), "Ġ"][::step]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, pad_token="!", eos_token="#")
    # Its own order differs from call to call, and decides which word an assistant's random number picks.
    tokenizer.get_vocab = lambda: {word: number for number, word in enumerate(words)}
    return tokenizer


def generate(model, tokens=8, **options):
    torch.manual_seed(0)
    return model.generate(**prompts((5,)), max_new_tokens=tokens, **options)


def stop_at_the_third_token(peer):
    tokenizer = letters()
    return {"tokenizer": tokenizer, "stop_strings": [tokenizer.decode(generate(peer)[0, 7])]}


OPTIONS = {
    "stop strings": stop_at_the_third_token,
    "early exit": lambda peer: {"assistant_early_exit": 1, "do_sample": True},
    "guidance": lambda peer: {"guidance_scale": 2.0},
    "an assistant with another tokenizer": lambda peer: {
        "assistant_model": make(seed=1, vocab_size=103),
        "tokenizer": letters(),
        "assistant_tokenizer": letters("abcdefgh", -1),
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_injected_models_and_generators_follow_transformers(name):
    peer = make()
    options, injected = OPTIONS[name](peer), megatron.init_inference(make())
    generator = Generator(injected.model.body.gpt)
    generator.generation_config = peer.generation_config
    expected = generate(peer, **options)
    assert torch.equal(generate(injected, **options), expected)
    assert torch.equal(generate(generator, **options), expected)


def stops_at_a_string(tp):
    peer = make(**ONE_LAYER)
    engine, options = start(copy.deepcopy(peer), 2, tp), stop_at_the_third_token(peer)
    result = generate(engine, **options)
    engine.destroy()
    assert result.size(1) <= 8
    assert torch.equal(result, generate(peer, **options))


@pytest.mark.parametrize("tp", [1, 2])
def test_the_hybrid_engine_stops_at_a_string(tp):
    on_ranks(2, stops_at_a_string, tp)


@pytest.mark.parametrize("samples", [False, True])
def test_an_injected_model_assists_one_with_another_tokenizer(samples):
    def result(assistant):
        vocabularies = {"tokenizer": letters(), "assistant_tokenizer": letters("abcdefgh", -1)}
        return generate(make(), assistant_model=assistant, do_sample=samples, **vocabularies)

    plain = make(seed=1, vocab_size=103)
    injected = megatron.init_inference(copy.deepcopy(plain)).module
    assert torch.equal(result(injected), result(plain))


def test_a_generator_can_be_called_without_saying_whether_to_use_a_cache():
    peer, ids = make(), prompts((5,))["input_ids"]
    output = Generator(megatron.init_inference(make()).model.body.gpt)(ids)
    assert torch.equal(output.logits.argmax(-1), peer(ids).logits.argmax(-1))
    assert output.past_key_values.get_seq_length() == 5


def assisted_under_tp(samples, tp, assistant_tp, as_generators):
    def split(model, size):
        injected = megatron.init_inference(model, mp_size=size).module
        if not as_generators:
            return injected
        generator = Generator(injected.model.body.gpt)
        generator.generation_config = injected.generation_config
        return generator

    def result(model, assistant, step):
        tokenizer = letters("abcdefgh", -1)
        words = list(tokenizer.get_vocab().items())
        tokenizer.get_vocab = lambda: dict(words[::step])
        options = {"assistant_model": assistant, "tokenizer": letters(), "assistant_tokenizer": tokenizer}
        return torch.cat([generate(model, 4, do_sample=samples, **options) for _ in range(2)], dim=1)

    model, assistant = make(**ONE_LAYER), make(seed=1, vocab_size=103, **ONE_LAYER)
    expected = result(copy.deepcopy(model), copy.deepcopy(assistant), step=1)
    model, assistant = split(model, tp), split(assistant, assistant_tp)
    # Each process of a real run lists the words in an order of its own.
    assert torch.equal(result(model, assistant, step=-1 if dist.get_rank() else 1), expected)


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize(("tp", "assistant_tp", "as_generators"), [(2, 1, False), (1, 2, False), (2, 2, True)])
def test_an_assistant_with_another_tokenizer_works_under_tp(samples, tp, assistant_tp, as_generators):
    on_ranks(2, assisted_under_tp, samples, tp, assistant_tp, as_generators)


@pytest.mark.parametrize("variant", ["llama", "mistral"])
def test_a_request_for_a_static_cache_gives_transformers_tokens(variant):
    inputs, injected = prompts(), megatron.init_inference(make(variant)).module
    settings = transformers.GenerationConfig(
        cache_implementation="static", max_new_tokens=8, pad_token_id=0, eos_token_id=2
    )
    expected = make(variant).generate(**inputs, generation_config=settings)
    assert torch.equal(injected.generate(**inputs, max_new_tokens=8, cache_implementation="static"), expected)
    assert torch.equal(injected.generate(**inputs, generation_config=settings), expected)
    generator = Generator(injected.model.body.gpt)
    generator.generation_config = settings
    assert torch.equal(generator.generate(**inputs), expected)
