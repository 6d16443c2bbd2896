"""Small tokenizers, and templates that behave as the stock ones of well-known models do."""

import json
from functools import cache
from itertools import groupby

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from megatron.data.chats import load_chats

CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou help.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LLAMA3 = (
    "{% macro head(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}"
    "{{ bos_token ~ head('system') ~ 'Date: ' ~ strftime_now('%b %Y') ~ '<|eot_id|>' }}"
    "{% for m in messages %}{{ head(m.role) ~ (m.content | trim) ~ '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ head('assistant') }}{% endif %}"
)
LLAMA2 = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ '<<SYS>>' ~ m.content ~ '<</SYS>>' }}"
    "{% elif m.role == 'user' %}{{ bos_token ~ '[INST] ' ~ (m.content | trim) ~ ' [/INST]' }}"
    "{% else %}{{ ' ' ~ (m.content | trim) ~ ' ' ~ eos_token }}{% endif %}{% endfor %}"
)
MISTRAL = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}"
    "{% if tools %}{{ '[TOOLS]' ~ (tools | tojson) }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' }}"
    "{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content ~ '\n\n' }}{% endif %}"
    "{{ m.content ~ '[/INST]' }}"
    "{% elif m.role == 'tool' %}{{ '[RESULT] ' ~ m.content ~ ' for ' ~ m.tool_call_id ~ '[/RESULT]' }}"
    "{% elif m.tool_calls %}{{ '[CALLS]' ~ (m.tool_calls | map(attribute='function') | list | tojson) ~ eos_token }}"
    "{% elif m.role == 'assistant' %}{{ ' ' ~ (m.content | trim) ~ eos_token }}{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system turns here') }}{% endif %}"
    "{{ '<start_of_turn>' ~ {'assistant': 'model'}.get(m.role, m.role) ~ '\n' ~ (m.content | trim) }}"
    "{{ '<end_of_turn>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
PHI3 = (
    "{% for m in messages %}{{ '<|' ~ m.role ~ '|>\n' ~ m.content ~ '<|end|>\n' }}{% endfor %}"
    "{{ '<|' ~ 'assistant|>\n' if add_generation_prompt else eos_token }}"
)
OLMO3 = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content }}"
    "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
QWEN3 = (
    "{% if tools %}{{ '<|im_start|>system\nTools: ' ~ (tools | tojson) ~ '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}"
    "{% if loop.last %}{{ '<think>\n' ~ (thought | trim) ~ '\n</think>\n\n' }}{% endif %}{{ parts[-1].lstrip('\n') }}"
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' ~ (call.function | tojson) ~ '</tool_call>' }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
_PHI3_TOKENS = [
    AddedToken(f"<|{name}|>", rstrip=True, normalized=False) for name in ("system", "user", "assistant", "end")
]
# The template, whether the tokenizer is like SentencePiece, its special tokens, and added ones that are not special.
MODELS = {
    "chatml": (CHATML, False, _CHATML_TOKENS, []),
    "llama3": (LLAMA3, False, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], []),
    "llama2": (LLAMA2, True, [], []),
    "mistral": (MISTRAL, True, ["[INST]", "[/INST]", "[TOOLS]", "[CALLS]", "[RESULT]", "[/RESULT]"], []),
    "gemma": (GEMMA, True, ["<start_of_turn>", "<end_of_turn>"], []),
    "phi3": (PHI3, True, [], _PHI3_TOKENS),
    "olmo3": (OLMO3, False, _CHATML_TOKENS, []),
    "qwen3": (QWEN3, False, _CHATML_TOKENS, ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
}


@cache
def _trained(is_sentencepiece):
    backend = Tokenizer(models.BPE())
    if is_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(33, 127)), "\n", "é", "🙂"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = ["Who is the assistant? It is me. Yes, the sky is blue user system", "\n\n"]
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend.to_str()


def tokenizer_of(name, template=None):
    """Its end of text is `</s>`, which closes a reply only for Llama 2 and Mistral."""
    own_template, is_sentencepiece, special, added = MODELS[name]
    backend = Tokenizer.from_str(_trained(is_sentencepiece))
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens(added)
    if is_sentencepiece:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template or own_template}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def turns(*texts, system=None):
    """A user and the assistant say these in turn."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load(path, tokenizer, **settings):
    defaults = {"pairs": False, "longest": None, "too_long": "refuse", "shows_progress": False}
    return load_chats([str(path)], tokenizer, **{"cache_folder": str(path.parent / ".cache"), **defaults, **settings})


def load_one(folder, tokenizer, record, **settings):
    return load(write(folder / "chats.jsonl", [record]), tokenizer, **settings)[0]


def targets(tokenizer, conversation):
    """The text of each run of targets."""
    runs = groupby(zip(*conversation, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([int(token) for token, _ in run]) for is_target, run in runs if is_target]
