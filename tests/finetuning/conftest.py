import pytest
import torch
import transformers

from tests.finetuning import chats


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A folder with a Llama whose weights are large, and its chat tokenizer."""
    folder = tmp_path_factory.mktemp("chat-model")
    sizes = {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 9, "num_key_value_heads": 3}
    ids = {"pad_token_id": 0, "bos_token_id": chats.START, "eos_token_id": chats.END}
    config = transformers.LlamaConfig(
        vocab_size=chats.WORDS, num_hidden_layers=2, max_position_embeddings=128, initializer_range=0.2, **sizes, **ids
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    chats.save_tokenizer(folder)
    return folder
