"""The globals and entry points that Megatron-DeepSpeed's scripts expect. Only a program that uses one imports this."""

from megatron.compat import core

core.install()
