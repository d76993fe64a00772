"""The names that loratune imports from pydantic, for an offline machine that lacks it. They check and convert nothing.

Only gpu_check.py uses this, and it writes every setting as the value that validation would give.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, Self, get_args

ConfigDict = dict


class ValidationError(ValueError):
    pass


def _ignored(*args: Any, **kwargs: Any) -> None:
    """For the rules in a field's annotation."""


def _left_as_a_method(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda method: method


AfterValidator = BeforeValidator = Field = _ignored
field_validator = model_validator = _left_as_a_method


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.model_dump() if isinstance(value, BaseModel) else value


def _nested(kind: Any, value: Any) -> Any:
    """A dict becomes a model, where its field holds one."""
    models = [own for own in (kind, *get_args(kind)) if hasattr(own, "model_validate")]
    return models[0].model_validate(value) if models and isinstance(value, dict) else value


class BaseModel:
    model_fields: dict[str, Any]  # each field's type

    def __init_subclass__(cls) -> None:
        cls.model_fields = cls.__annotations__

    def __init__(self, **values: Any) -> None:
        self.model_fields_set = set(values)
        for name, kind in self.model_fields.items():
            value = values[name] if name in values else deepcopy(getattr(self, name))
            setattr(self, name, _nested(kind, value))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in self.model_fields)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and dict(self) == dict(other)

    @classmethod
    def model_validate(cls, values: dict[str, Any]) -> Self:
        return cls(**values)

    def model_copy(self, update: dict[str, Any]) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | update)

    def model_dump(self, exclude_none: bool = False) -> dict[str, Any]:
        return {name: _plain(value) for name, value in self if value is not None or not exclude_none}
