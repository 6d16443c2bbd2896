"""`megatron.text_generation`, against transformers."""

from contextlib import contextmanager

import pytest
import torch

import megatron
from megatron.errors import UsageError
from tests.checkpointing.sources import load_hf, make_hf
from tests.compat.test_scripts import command_line
from tests.models import assert_matches
from tests.ranks import on_ranks

PROMPTS = ["5 9 2", "7 1 8 30 4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    make_hf(path, vocab_size=257)
    return path


@contextmanager
def loaded(folder, flags):
    from megatron.checkpointing import load_checkpoint
    from megatron.training import get_model

    with command_line(f"--load {folder} --finetune --micro-batch-size 1 {flags}".split()) as example:
        megatron.initialize_megatron()
        model = get_model(example["provide_model"])
        load_checkpoint(model)
        yield model[0]


def ids_of(prompt):
    return [int(word) for word in prompt.split()]


def greedy(reference, ids, length):
    return reference.generate(torch.tensor([ids]), max_length=length, do_sample=False, eos_token_id=None)[0].tolist()


def generates(folder, tp):
    from megatron.text_generation import beam_search_and_post_process, generate, generate_and_post_process

    reference = load_hf(folder).float()
    expected = [greedy(reference, ids_of(prompt), 11) for prompt in PROMPTS]
    with loaded(folder, f"--tokenizer-type NullTokenizer --vocab-size 256 --tensor-model-parallel-size {tp}") as model:
        args = megatron.get_args()
        given = (PROMPTS, 6, True, 1) if args.rank == 0 else ()
        texts, words, log_probs, tokens = generate_and_post_process(model, *given)
        assert tokens == expected == [ids_of(text) for text in texts] == [list(map(int, row)) for row in words]
        ids = torch.tensor(expected)
        scores = reference(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].detach()
        assert_matches(torch.tensor(log_probs), scores)
        assert_matches(generate(model, PROMPTS)[2][1].cpu(), scores[1, :4])
        assert model.training

        # A nucleus that has shrunk to nothing, or no heat, leaves the likeliest token.
        for options in ({"top_p_sampling": 1e-6}, {"temperature": 1e-6}):
            assert generate(model, PROMPTS, 6, **options)[0].tolist() == expected
        drawn = [generate(model, PROMPTS, 6, random_seed=seed)[0].tolist() for seed in (1, 1, 2)]
        assert expected != drawn[0] == drawn[1] != drawn[2]
        shrunk = generate(model, PROMPTS[:1], 6, top_p_sampling=1.0, top_p_decay=1e-6, random_seed=1)[0][0].tolist()
        assert expected[0][:9] != shrunk == greedy(reference, shrunk[:4], 9)

        args.eos_id = expected[0][5]
        end = expected[0].index(args.eos_id, 3) + 1
        for stops, width in ((True, end), (False, 9)):
            tokens, lengths, _ = generate(
                model, PROMPTS[:1], 6, top_k_sampling=1, use_eod_token_for_early_termination=stops
            )
            assert (tokens.tolist(), lengths.tolist()) == ([expected[0][:width]], [end])

        for stop, penalty in ((50256, 1), (expected[0][4], 0.5)):
            theirs = reference.generate(
                ids[:1, :3],
                max_new_tokens=6,
                num_beams=3,
                num_return_sequences=2,
                length_penalty=penalty,
                eos_token_id=stop,
                pad_token_id=256,
                return_dict_in_generate=True,
                output_scores=True,
            )
            texts, _, scores = beam_search_and_post_process(model, PROMPTS[:1], 6, 3, False, stop, 2, penalty)
            rows = theirs.sequences.where(theirs.sequences != stop, 256).tolist()
            assert [ids_of(text) for text in texts] == [row + [256] * (9 - len(row)) for row in rows]
            assert_matches(torch.tensor(scores), theirs.sequences_scores)
        with pytest.raises(UsageError, match="top_k_sampling and top_p_sampling"):
            generate(model, PROMPTS, 1, top_k_sampling=2, top_p_sampling=0.5)
        return generate(model, PROMPTS, 6)[0].tolist()


@pytest.mark.parametrize("tp", [1, 2])
def test_greedy_text_beams_and_scores_are_transformers(folder, tp):
    first, *others = on_ranks(tp, generates, folder, tp)
    assert others == [first] * (tp - 1)


def ends_lines(folder):
    from megatron.text_generation import generate_and_post_process

    with loaded(folder, "--tokenizer-type ByteTokenizer") as model:
        # Every token is followed by a newline, or failing that by "x".
        bias = torch.zeros(257).index_put((torch.tensor([10, 120]),), torch.tensor([2e3, 1e3]))
        model.output_layer.register_forward_hook(lambda module, inputs, logits: logits + bias.to(logits.device))
        switches = "stop_on_eol", "stop_on_double_eol", "prevent_newline_after_colon", "add_BOS"
        return [
            generate_and_post_process(model, ["a:"], 3, top_k_sampling=1, **{name: True})[0][0] for name in switches
        ]


def test_newlines_end_a_text_or_are_kept_from_a_colon(folder):
    assert on_ranks(1, ends_lines, folder) == [["a:\n", "a:\n\n", "a:x\n\n", "<|endoftext|>a:\n\n\n"]]
