"""Megatron-DeepSpeed's flags and Lockstep's own, as a table."""

from megatron.config.flags.rows import FIELDS, Flag, Kind
from megatron.config.flags.table import FLAGS, SECTIONS

__all__ = ["FIELDS", "FLAGS", "SECTIONS", "Flag", "Kind"]
