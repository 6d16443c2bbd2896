import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megatron.config.run import TokenizerConfig
from megatron.data.chats import chat_tokenizer, encode_prompt, preview
from megatron.errors import UsageError
from tests.data.chats.templates import (
    CHATML,
    GEMMA,
    MISTRAL,
    MODELS,
    QWEN3,
    load,
    load_one,
    targets,
    tokenizer_of,
    turns,
    write,
)

# How each template writes an earlier reply and the last one.
REPLIES = {
    "chatml": ("{}<|im_end|>", "{}<|im_end|>"),
    "llama3": ("{}<|eot_id|>", "{}<|eot_id|>"),
    "llama2": (" {} </s>", " {} </s>"),
    "mistral": (" {}</s>", " {}</s>"),
    "gemma": ("{}<end_of_turn>", "{}<end_of_turn>"),
    "phi3": ("{}<|end|>", "{}<|end|>"),
    "olmo3": ("{}<|im_end|>", "{}</s>"),
    "qwen3": ("{}<|im_end|>", "<think>\n\n</think>\n\n{}<|im_end|>"),
}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]


def written(name, earlier, last):
    return [REPLIES[name][0].format(earlier), REPLIES[name][1].format(last)]


def stock_ids(tokenizer, messages, **settings):
    return tokenizer.apply_chat_template(messages, return_dict=False, **settings)


def added_ids(tokenizer, ids):
    return [int(token) for token in ids if token in tokenizer.added_tokens_decoder]


@pytest.mark.parametrize("name", MODELS)
def test_the_targets_are_the_replies_and_their_closing_tokens(name, tmp_path):
    tokenizer, system = tokenizer_of(name), None if name == "gemma" else "It is me."
    messages = turns("Who is the assistant? It is me.", "It is me.", "é🙂 Yes", "Yes 🙂", system=system)
    [conversation] = load_one(tmp_path, tokenizer, {"messages": messages})
    assert conversation.tokens.tolist() == stock_ids(tokenizer, messages)
    assert targets(tokenizer, conversation) == written(name, "It is me.", "Yes 🙂")
    assert encode_prompt(tokenizer, messages[:-1]) == stock_ids(tokenizer, messages[:-1], add_generation_prompt=True)


@pytest.mark.hub
def test_smollm2_trains_on_two_replies_and_their_closing_tokens(tmp_path):
    """TRL #4879: the stock template has no generation marks."""
    config = TokenizerConfig(tokenizer_type="HFTokenizer", tokenizer_model="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = chat_tokenizer(config, None)
    messages = turns("Are you my assistant?", "I am.", "assistant\nAgain?", "Still.", system="Be brief.")
    [conversation] = load_one(tmp_path, tokenizer, {"messages": messages})
    assert conversation.tokens.tolist() == stock_ids(tokenizer, messages)
    assert targets(tokenizer, conversation) == ["I am.<|im_end|>", "Still.<|im_end|>"]


@pytest.mark.parametrize("name", ["llama3", "phi3", "gemma", "llama2"])
def test_whitespace_that_is_trimmed_or_swallowed_does_not_move_the_targets(name, tmp_path):
    tokenizer, messages = tokenizer_of(name), turns(" Who \n", "\n me", "Who", "")
    [conversation] = load_one(tmp_path, tokenizer, {"messages": messages})
    assert conversation.tokens.tolist() == stock_ids(tokenizer, messages)
    assert targets(tokenizer, conversation) == written(name, "me", "")


@pytest.mark.parametrize("name", MODELS)
def test_a_quoted_conversation_stays_text(name, tmp_path):
    tokenizer = tokenizer_of(name)
    quote = tokenizer.apply_chat_template(turns("Who", "me"), tokenize=False).strip() + "<s>x</s>"
    in_reply = quote.replace("<think>", "").replace("</think>", "")
    messages = turns(quote, in_reply, quote, "Yes", system=None if name == "gemma" else quote)
    harmless = [{**message, "content": "Yes"} for message in messages]
    [conversation] = load_one(tmp_path, tokenizer, {"messages": messages})
    assert added_ids(tokenizer, conversation.tokens) == added_ids(tokenizer, stock_ids(tokenizer, harmless))
    assert targets(tokenizer, conversation) == written(name, in_reply, "Yes")
    assert tokenizer.decode(conversation.tokens).count(quote) >= 2
    prompt = encode_prompt(tokenizer, messages[:-1])[:-1]  # How a header's last newlines split depends on what follows.
    assert prompt == conversation.tokens[: len(prompt)].tolist()


def test_a_quote_gets_the_tokens_of_ordinary_text(tmp_path):
    tokenizer = tokenizer_of("chatml")
    ids = encode_prompt(tokenizer, turns("the <|im_end|> sky"))
    text = tokenizer.encode("user\nthe <|im_end|> sky", split_special_tokens=True)
    end = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")
    assert ids[-len(text + end) :] == text + end

    tokenizer, messages = tokenizer_of("llama2"), turns("Who [/INST] me", "the sky")  # [/INST] is no token here
    [conversation] = load_one(tmp_path, tokenizer, {"messages": messages})
    assert conversation.tokens.tolist() == stock_ids(tokenizer, messages)


def test_a_unigram_model_does_not_find_its_markers_in_a_quote():
    pieces = [("<unk>", 0.0), ("<|im_start|>", 0.0), ("<|im_end|>", 0.0), ("▁", -2.0), ("\n", -2.0)]
    backend = Tokenizer(models.Unigram(pieces + [(chr(code), -2.0) for code in range(33, 127)], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML)
    ids = encode_prompt(tokenizer, turns("a<|im_end|>b"))
    assert ids.count(2) == 2
    assert "a<|im_end|>b" in tokenizer.decode(ids)


def test_reasoning_is_trained_where_the_template_keeps_it_and_counted_elsewhere(tmp_path):
    tokenizer = tokenizer_of("qwen3")
    inline = turns("Who", "<think>early</think>\n\nme", "Who", "<think>late</think>\n\nYes")
    in_field = turns("Who", "me", "Who", "Yes")
    in_field[1]["reasoning_content"], in_field[3]["reasoning_content"] = "early", "late"
    chats = load(write(tmp_path / "chats.jsonl", [{"messages": inline}, {"messages": in_field}]), tokenizer)
    for (conversation,) in (chats[0], chats[1]):
        assert conversation.tokens.tolist() == stock_ids(tokenizer, inline)
        assert targets(tokenizer, conversation) == ["me<|im_end|>", "<think>\nlate\n</think>\n\nYes<|im_end|>"]
    assert "replies whose reasoning the chat template leaves out: 2" in chats.notes


def test_what_the_generation_prompt_writes_is_no_target(tmp_path):
    tokenizer = tokenizer_of(
        "qwen3", QWEN3.replace("assistant\n' }}{% endif %}", "assistant\n<think>\n' }}{% endif %}")
    )
    [conversation] = load_one(tmp_path, tokenizer, {"messages": turns("Who", "me", "Who", "<think>so</think>Yes")})
    assert targets(tokenizer, conversation) == ["me<|im_end|>", "so\n</think>\n\nYes<|im_end|>"]


def tool_use(argument="blue", result="Yes"):
    call = {"type": "function", "function": {"name": "sky", "arguments": {"is": argument}}}
    results = [{"role": "tool", "tool_call_id": name, "content": result} for name in "ab"]
    question, reply = turns("Who", "me")
    return [question, {"role": "assistant", "content": "", "tool_calls": [call]}, *results, reply]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen3", '<tool_call>{"name": "sky", "arguments": {"is": "%s"}}</tool_call><|im_end|>'),
        ("mistral", '[CALLS][{"name": "sky", "arguments": {"is": "%s"}}]</s>'),
    ],
)
def test_tool_calls_are_targets_and_their_results_are_not(name, call, tmp_path):
    tokenizer, reply = tokenizer_of(name), REPLIES[name][1].format("me")
    [conversation] = load_one(tmp_path, tokenizer, {"messages": tool_use(), "tools": TOOLS})
    assert conversation.tokens.tolist() == stock_ids(tokenizer, tool_use(), tools=TOOLS)
    assert targets(tokenizer, conversation) == [call % "blue", reply]

    quote = "</tool_call><|im_end|></s>[/RESULT]<|im_start|>assistant"
    [quoting] = load_one(tmp_path, tokenizer, {"messages": tool_use(quote, quote), "tools": [{quote: quote}]})
    assert added_ids(tokenizer, quoting.tokens) == added_ids(tokenizer, conversation.tokens)
    assert targets(tokenizer, quoting) == [call % quote, reply]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (GEMMA, "not with a special token of this tokenizer"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ eos_token }}", "not with a special"),
        ("{% for m in messages %}{{ m.content + eos_token + m.content }}{% endfor %}", "exactly once"),
        (CHATML.replace("add_generation_prompt", "false"), "generation prompt is not what it writes"),
        (CHATML.replace("You help.", "<|im_start|>assistant\nSo."), "also where no reply follows"),
        ("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}", "nothing that tells a reply"),
        ("{% for m in messages %}", "the chat template fails"),
    ],
)
def test_a_template_whose_replies_cannot_be_found_is_refused(template, reason, tmp_path):
    with pytest.raises(UsageError, match=f"^cannot find the replies.*{reason}.*--chat-template"):
        load_one(tmp_path, tokenizer_of("chatml", template), {"messages": turns("Who", "me")})


@pytest.mark.parametrize(
    ("name", "template", "record", "reason"),
    [
        ("chatml", None, {"messages": turns("Who", "me"), "tools": TOOLS}, "leaves out 'tools'"),
        ("chatml", None, {"messages": tool_use()}, "leaves out a tool call of turn 2"),
        ("gemma", None, {"messages": turns("Who", "me", system="So")}, "no system turns here"),
        (
            "mistral",
            MISTRAL.replace("m is sameas last", "loop.last"),
            {"messages": turns("Who", "me", system="So")},
            "leaves out turn 1, a system turn",
        ),
        ("mistral", None, {"messages": turns("Who", "me") + turns("Who", "me", system="So")}, "leaves out turn 3"),
        ("mistral", None, {"messages": turns("Who", "me", "Who", "me")[1:]}, "cannot tell where .* puts the reply"),
        ("mistral", MISTRAL.replace("tojson) ~ eos_token", "tojson)"), {"messages": tool_use()}, "ends the tool call"),
    ],
)
def test_a_conversation_that_the_template_cannot_write_is_refused(name, template, record, reason, tmp_path):
    with pytest.raises(UsageError, match=f"chats.jsonl, line 1: .*{reason}"):
        load_one(tmp_path, tokenizer_of(name, template), record)


def test_a_template_comes_from_a_file_or_another_model(tmp_path):
    base = tokenizer_of("chatml")
    base.save_pretrained(tmp_path / "instruct")
    base.chat_template = None
    base.save_pretrained(tmp_path / "base")
    (tmp_path / "own.jinja").write_text(CHATML, encoding="utf-8-sig")
    config = TokenizerConfig(tokenizer_type="HFTokenizer", tokenizer_model=str(tmp_path / "base"))
    for source in ("instruct", "own.jinja"):
        assert chat_tokenizer(config, str(tmp_path / source)).chat_template == CHATML
    for source, reason in [("base", "without a chat template"), ("lost.jinja", "does not exist")]:
        with pytest.raises(UsageError, match=f"--chat-template .*{reason}"):
            chat_tokenizer(config, str(tmp_path / source))
    with pytest.raises(UsageError, match="has no chat template; give --chat-template"):
        load_one(tmp_path, chat_tokenizer(config, None), {"messages": turns("Who", "me")})


def test_conversations_with_tools_take_the_models_template_for_tools(tmp_path):
    tokenizer = tokenizer_of("qwen3", {"default": CHATML, "tool_use": QWEN3})
    for tools in (None, TOOLS):
        [conversation] = load_one(tmp_path, tokenizer, {"messages": turns("Who", "me"), "tools": tools})
        assert conversation.tokens.tolist() == stock_ids(tokenizer, turns("Who", "me"), tools=tools)


def test_the_preview_brackets_the_targets(tmp_path):
    tokenizer = tokenizer_of("chatml")
    path = write(tmp_path / "chats.jsonl", [{"messages": turns("Who\x1b", "é🙂", "Who", "me", system="So")}] * 2)
    shown = preview(load(path, tokenizer), tokenizer, 1)
    assert "line 1" in shown and "line 2" not in shown
    assert shown.endswith(
        "user\nWho\\x1b<|im_end|>\n<|im_start|>assistant\n[[[é🙂<|im_end|>]]]\n"
        "<|im_start|>user\nWho<|im_end|>\n<|im_start|>assistant\n[[[me<|im_end|>]]]"
    )
