"""The kinds of rule that the tools' tables are made of."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from loratune.config.importing.draft import Draft, NoEquivalent, Setting, Value, is_on
from loratune.config.schema import Config


def schema_accepts(key: str, value: Value) -> bool:
    """Whether the value suits its key. Whether keys suit each other is checked once all are converted."""
    try:
        Config.model_validate({"model": "any", key: value})
    except ValidationError as invalid:
        return not any(key in error["loc"] for error in invalid.errors())
    return True


def _is_same(value: Value, other: str) -> bool:
    try:
        return float(str(value)) == float(other)
    except ValueError:
        return str(value).lower() == other


@dataclass(frozen=True)
class Becomes:
    """The same value under a key of ours."""

    ours: str

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        draft.settings[self.ours] = Setting(value, key)


@dataclass(frozen=True)
class Choice:
    """Their names for the values of a key of ours."""

    ours: str
    names: Mapping[str, str]

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        name = str(value).lower()
        if name not in self.names:
            raise NoEquivalent(f"loratune has nothing like {value}. Write one of {', '.join(self.names)}.")
        draft.settings[self.ours] = Setting(self.names[name], key)


@dataclass(frozen=True)
class Switch:
    """A flag that, when on, stands for one value of a key of ours."""

    ours: str
    value: str

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        if is_on(value):
            draft.settings[self.ours] = Setting(self.value, key)
        else:
            draft.dropped[key] = "it is off"


@dataclass(frozen=True)
class PartOf:
    """A key that the rule of another key reads, to work out a key of ours."""

    ours: str

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        draft.folded[key] = self.ours


@dataclass(frozen=True)
class Dropped:
    """A key that changes speed, memory or bookkeeping, and the result only by rounding."""

    reason: str

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        draft.dropped[key] = self.reason


@dataclass(frozen=True)
class Differs:
    """A key whose purpose loratune serves in a way of its own, which the user is told."""

    how: str

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        if is_on(value):
            draft.differences[key] = self.how
        else:
            draft.dropped[key] = "it is off"


@dataclass(frozen=True)
class Refused:
    """A key that changes the result and has no equivalent, unless it is off. `neutral` replaces what counts as off."""

    reason: str
    neutral: tuple[str, ...] | None = None

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        if self.neutral is None and not is_on(value):
            draft.dropped[key] = "it is off"
        elif any(_is_same(value, neutral) for neutral in self.neutral or ()):
            draft.dropped[key] = "it says what loratune does anyway"
        else:
            raise NoEquivalent(self.reason)
