"""From an Axolotl, LLaMA-Factory or TRL config to ours. Each tool is a table with a rule for each of its keys."""

from collections.abc import Mapping

from loratune.config.importing.axolotl import AXOLOTL
from loratune.config.importing.draft import Draft, NoEquivalent, Setting, Tool, Value
from loratune.config.importing.llama_factory import LLAMA_FACTORY
from loratune.config.importing.rules import schema_accepts
from loratune.config.importing.selection import check_intervals
from loratune.config.importing.trl import TRL

__all__ = ["TOOLS", "Draft", "Setting", "Value", "convert", "detect_tool"]

TOOLS = (AXOLOTL, LLAMA_FACTORY, TRL)

_ONLY_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "lora_rank", "lora_target", "dataset_dir"}


def detect_tool(given: Mapping[str, object]) -> Tool | None:
    """The tool whose config this is, by how it names its model."""
    if "base_model" in given:
        return AXOLOTL
    if "model_name_or_path" in given:
        return LLAMA_FACTORY if _ONLY_LLAMA_FACTORY & set(given) else TRL
    return None


def _as_typed(value: object) -> Value:
    """Keyword arguments, as they would have been read from YAML."""
    if isinstance(value, Mapping):
        return {str(key): _as_typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_typed(item) for item in value]
    return None if value is None else str(value)


def _with_values(given: Mapping[str, object]) -> dict[str, Value]:
    return {str(key): _as_typed(value) for key, value in given.items() if value is not None}


def convert(tool: Tool, given: Mapping[str, object], devices: int | None = None) -> Draft:
    """Apply the tool's rules to every key. What cannot be converted is in the draft's `problems`, all at once."""
    objective = tool.objective_of(_with_values(given))
    section = given.get(tool.objective_sections.get(objective, ""))
    if isinstance(section, Mapping):
        given = {**given, **section}
    typed = _with_values(given)
    all_defaults = {**tool.defaults, **tool.objective_defaults.get(objective, {})}
    defaults = {key: value for key, value in all_defaults.items() if key not in typed}
    empty = [key for key in given if key not in typed]
    draft = Draft(tool, typed | defaults, empty, devices, objective)
    for key, value in draft.given.items():
        rule = tool.rule_for(key, objective)
        try:
            if rule is None:
                raise NoEquivalent("loratune does not know this key. Remove it, if it does not change the result.")
            rule(draft, key, value)
        except NoEquivalent as reason:
            draft.problems[key] = str(reason)
    check_intervals(draft)

    for ours, setting in draft.settings.items():
        if not schema_accepts(ours, setting.value):
            draft.problems.setdefault(setting.source, f"its value is not one that `{ours}` takes. Correct it.")
        if setting.source not in typed and not setting.comment:
            draft.settings[ours] = Setting(setting.value, setting.source, f"{tool.name}'s default")
    draft.dropped = {key: reason for key, reason in draft.dropped.items() if key in typed}
    draft.dropped |= dict.fromkeys(empty, "no value is given")
    return draft
