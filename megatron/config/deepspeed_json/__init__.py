"""Reads the file that --deepspeed_config names."""

from megatron.config.deepspeed_json.document import load_document
from megatron.config.deepspeed_json.reader import DeepSpeedJson, Setting, deepspeed_options, read_deepspeed_json

__all__ = ["DeepSpeedJson", "Setting", "deepspeed_options", "load_document", "read_deepspeed_json"]
