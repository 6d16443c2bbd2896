"""A view of a transformers config that records what is read, so that the settings nobody read can be refused."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from megatron.errors import UsageError
from megatron.families.metadata import is_metadata

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def require(name: str, value: object, *supported: object) -> None:
    if value in supported:
        return
    message = f"{name} {value!r} is not supported"
    choices = [repr(choice) for choice in supported if choice is not None]
    raise UsageError(f"{message}; Lockstep has {', '.join(choices)}" if choices else message)


class Settings:
    def __init__(self, config: "PreTrainedConfig") -> None:
        self._config = config
        self._known: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.accept(name)
        return getattr(self._config, name)

    def get(self, name: str) -> Any:
        """None if the config does not have this setting."""
        self.accept(name)
        return getattr(self._config, name, None)

    def require(self, name: str, *supported: object) -> Any:
        """The setting's value, which is refused unless it is one of `supported`."""
        value = self.get(name)
        require(name, value, *supported)
        return value

    def positive(self, name: str) -> Any:
        value = self[name]
        if not value > 0:
            raise UsageError(f"{name} must be positive, not {value!r}")
        return value

    def accept(self, *names: str) -> None:
        """Count these settings as known, whatever their values."""
        self._known.update(self._config.attribute_map.get(name, name) for name in names)

    def is_known(self, name: str) -> bool:
        return self._config.attribute_map.get(name, name) in self._known or is_metadata(name)

    def refuse_unknown(self) -> None:
        """Refuse each setting that nobody read, unless it is at its default, or is None and has no default.

        A default is what a field means in files from before transformers added it, so a new release of transformers
        does not make those files unreadable.
        """
        config_class = type(self._config)
        declared = [field.name for field in fields(self._config)]
        for name in dict.fromkeys([*declared, *vars(self._config)]):
            if self.is_known(name):
                continue
            value = getattr(self._config, name)
            if name in declared:
                default = getattr(config_class(), name)
                way_out = f"it accepts only the default, {default!r}"
            else:
                default = None
                way_out = "if the model does not depend on it, remove it from the config"
            if value != default:
                raise UsageError(
                    f"{name} {value!r} is not supported: Lockstep does not know this setting of "
                    f"{config_class.__name__}; {way_out}"
                )
