"""The model that a folder or a name on the hub describes. A transformers model needs only its config.json."""

from pathlib import Path

from megatron.checkpointing import hf_files
from megatron.checkpointing.formats import format_of, open_checkpoint
from megatron.checkpointing.hf.reader import read_config
from megatron.checkpointing.peft import layout as peft
from megatron.checkpointing.peft.settings import with_adapter
from megatron.config import ModelConfig
from megatron.errors import UsageError


def describe_model(source: str, qkv_layout: str | None = None) -> ModelConfig:
    path = _config_folder(source)
    if format_of(path) == "hf":
        return read_config(path)[1]
    if format_of(path) == "peft" and not (path / "config.json").is_file():
        settings = hf_files.read_json(path / peft.CONFIG)
        family, base = read_config(_config_folder(str(settings.get("base_model_name_or_path"))))
        return with_adapter(base, family, settings)
    return open_checkpoint(path, qkv_layout=qkv_layout, allows_own_tensors=True, keeps_adapter=True).config


def _config_folder(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path.parent if path.name == "config.json" else path
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(source, "config.json")).parent
    except Exception as error:  # from the network or the hub
        cause = str(error).strip().splitlines()[0]
        raise UsageError(
            f"{source} is not a folder, and the Hugging Face hub gives no config.json of it: {cause}"
        ) from error
