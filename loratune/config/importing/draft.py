"""Another tool's config on its way to ours: what it has become so far, and what could not be carried over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

# Scalars stay as they were typed, for the schema to convert.
Value = str | list["Value"] | dict[str, "Value"] | None


class NoEquivalent(Exception):
    """A key changes the result, and loratune cannot do the same. The message says what to do instead."""


@dataclass(frozen=True)
class Setting:
    """One of our keys' values, the key of theirs that it came from, and how, if that needs saying."""

    value: Value
    source: str
    comment: str = ""


@dataclass
class Draft:
    """`given` is their config over their defaults, which are not ours. It has no key that is null."""

    tool: "Tool"
    given: dict[str, Value]
    empty: list[str]  # the keys that their config has as null
    devices: int | None = None  # how many it trained on, where the user has said
    objective: str = "sft"  # ours, for the one that it trains

    settings: dict[str, Setting] = field(default_factory=dict)  # by our key
    folded: dict[str, str] = field(default_factory=dict)  # their key -> the key of ours that it is a part of
    dropped: dict[str, str] = field(default_factory=dict)  # their key -> why it is not needed
    differences: dict[str, str] = field(default_factory=dict)  # their key -> how training will differ
    problems: dict[str, str] = field(default_factory=dict)  # their key -> why it cannot be converted
    packed_by: str | None = None  # the key under which their batches count packed rows, where ours count examples
    roles: set[str] | None = None  # the only roles of columns that they would read, where their config says

    def values(self) -> dict[str, Value]:
        return {key: setting.value for key, setting in self.settings.items()}


# What one key of theirs does to the draft. It gets the key and its value, and may raise NoEquivalent.
Rule = Callable[[Draft, str, Value], None]


@dataclass(frozen=True)
class Tool:
    """`rules` are by key. Several keys can share one, with spaces between, and `*` stands for any text.

    `objective_of` gives our name for a config's objective, and `sft` for one that its key's rule will refuse.
    """

    name: str
    defaults: Mapping[str, Value]
    rules: Mapping[str, Rule]
    objective_of: Callable[[Mapping[str, Value]], str]
    objective_defaults: Mapping[str, Mapping[str, Value]]  # by objective, over `defaults`
    objective_rules: Mapping[str, Mapping[str, Rule]] = field(default_factory=dict)  # by objective, over `rules`
    objective_sections: Mapping[str, str] = field(default_factory=dict)  # the key under which its own keys stand

    def rule_for(self, key: str, objective: str = "sft") -> Rule | None:
        """A later rule wins, so that a tool can override the Trainer's."""
        for patterns, rule in reversed([*self.rules.items(), *self.objective_rules.get(objective, {}).items()]):
            if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
                return rule
        return None


def is_on(value: Value) -> bool:
    if isinstance(value, str):
        return value.lower() not in ("", "false", "no", "off", "none", "0", "0.0")
    return bool(value)


def as_number(key: str, value: Value) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = float("nan")
    if not abs(number) < 2**63:  # also true of nan
        raise NoEquivalent(f"`{key}` is not a number. Write one.")
    return number


def as_list(value: Value) -> list[Value]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def as_names(value: Value) -> list[str]:
    """From a list, or from one text with commas."""
    items = value.split(",") if isinstance(value, str) else as_list(value)
    return [str(item).strip() for item in items]


def as_mapping(key: str, value: Value) -> dict[str, Value]:
    """Without the keys that are null."""
    if not isinstance(value, dict):
        raise NoEquivalent(f"`{key}` does not hold `key: value` lines. Write it as its own tool reads it.")
    return {name: item for name, item in value.items() if item is not None}
