"""What converting a preference objective takes, in any of the tools."""

from dataclasses import dataclass

from loratune.config.importing.draft import Draft, NoEquivalent, Setting, Value, is_on
from loratune.config.importing.rules import Dropped, Refused
from loratune.config.objectives import OBJECTIVES

UNUSED = Dropped("this objective does not use it")
OTHER_VARIANT = Refused("loratune has DPO, ORPO, SimPO and KTO in their plain forms only. Remove it to train so.")
OTHER_REFERENCE = Refused("loratune's reference is the model as the run begins. Remove it to use that.")
REFERENCE_ONCE = Dropped("the reference is computed once for each example")


@dataclass(frozen=True)
class OfObjective:
    """A key of ours that only some objectives have. `only` narrows those to the ones that use it in their tool."""

    ours: str
    only: tuple[str, ...] = tuple(OBJECTIVES)

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        if draft.objective in self.only and self.ours in OBJECTIVES[draft.objective].keys:
            draft.settings[self.ours] = Setting(value, key)
        else:
            UNUSED(draft, key, value)


def set_objective(draft: Draft, key: str) -> None:
    """`key` is the one of theirs that names it."""
    draft.settings["objective"] = Setting(draft.objective, key)
    if draft.objective == "kto":
        draft.differences[key] = "KTO's KL is estimated over a whole step, where they estimate it for each micro-batch"


def note_trls_supervised_term(draft: Draft, key: str) -> None:
    """For the ORPO and SimPO of TRL, which Axolotl runs too."""
    weighing = "each pair counts alike in the supervised term, where TRL weighs a micro-batch's pairs by their length"
    if draft.objective == "orpo":
        draft.differences[key] = f"{weighing}, and trains their prompts too"
    elif draft.objective == "simpo" and is_on(draft.given.get("cpo_alpha")):
        draft.differences[key] = weighing


def lora_dropout(draft: Draft, key: str, value: Value) -> None:
    """By default, their preference trainers turn off every dropout layer, the adapter's too."""
    if draft.objective != "sft" and is_on(draft.given.get("disable_dropout", "true")):
        draft.settings["lora_dropout"] = Setting("0", key, "their preference training turns dropout off")
    else:
        draft.settings["lora_dropout"] = Setting(value, key)


def trls_label_smoothing(draft: Draft, key: str, value: Value) -> None:
    if draft.objective == "dpo" and is_on(value):
        raise NoEquivalent(
            "some versions of TRL's plain DPO use it, and others ignore it. Remove it, and if you want it, add "
            "`label_smoothing` to the converted config."
        )
    OfObjective("label_smoothing")(draft, key, value)
