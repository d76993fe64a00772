"""Whether the run that is asked for is the one that a folder holds, and so what training there should do."""

from enum import Enum, auto
from pathlib import Path

from loratune.config import Config
from loratune.config.functions import without_place
from loratune.errors import InputError
from loratune.model.adapters import WEIGHTS_FILE
from loratune.runs.checkpoints import Checkpoints
from loratune.runs.locations import relocated
from loratune.runs.record import RunRecord, read_record

# These leave the result alone, or are compared as a number of steps. Any key that is listed nowhere must match.
_FREE_KEYS = (
    "trust_remote_code strategy devices max_memory max_host_memory offload_dir micro_batch_tokens output_dir "
    "save_steps eval_steps save_total_limit overwrite sample_replies report_to hub_model_id profile "
    "max_steps num_train_epochs metrics"
)
# These are compared by what they lead to, so that files may move. They are shown when that differs.
_CONTENT_KEYS = {
    "model": "model revision",
    "adapter": "adapter",
    "data": "dataset columns max_examples max_length chat_template chat_template_kwargs eval_fraction",
    "evaluation data": "eval_dataset eval_fraction max_eval_examples",
}


class Start(Enum):
    AFRESH = auto()
    RESUME = auto()  # and extend, if more steps are asked for
    TAKE_BACK = auto()  # to the length that the run had before an unfinished extension
    FINISHED = auto()


def _same_first_adapter(stored: RunRecord, wanted: RunRecord, run_dir: Path) -> bool:
    """For a run that noted no digest of it: whether the two names lead to one place."""
    before = relocated(stored.config, stored, run_dir.resolve()).get("adapter")
    now = wanted.config["adapter"]
    return Path(before).resolve() == Path(now).resolve() if before and now else before == now


def differences(stored: RunRecord, wanted: RunRecord, run_dir: Path) -> list[str]:
    """What sets two runs apart, other than their length."""
    now = wanted.config
    # A key that was added after the run was stored had its default.
    before = Config(model=now["model"], objective="sft").storable() | stored.config
    before["freeze_experts"] = stored.froze_experts
    changed = {key: f"{key}: {before[key]} -> {now[key]}" for key in now if before[key] != now[key]}

    exempt = " ".join([_FREE_KEYS, *_CONTENT_KEYS.values()]).split()
    if now["adapter"]:
        exempt += ["target_modules", "freeze_experts"]  # the adapter's own, however they are spelt
    if now["early_stopping_patience"] or now["load_best_model_at_end"]:
        exempt.remove("eval_steps")  # evaluations then decide the result
    rewards_before, rewards_now = ([without_place(entry) for entry in own["rewards"] or ()] for own in (before, now))
    if rewards_before == rewards_now:
        exempt.append("rewards")
    found = [text for key, text in changed.items() if key not in exempt]

    for name, keys in _CONTENT_KEYS.items():
        if name == "adapter" and name not in stored.contents:
            same = _same_first_adapter(stored, wanted, run_dir)
        else:
            same = stored.contents.get(name) == wanted.contents[name]
        if not same:
            found.append(f"the content of the {name}")
            found += [changed[key] for key in keys.split() if key in changed]
    return found


def _may_be_tokenized_anew(stored: RunRecord, wanted: RunRecord, found: list[str]) -> bool:
    """Whether all that differs may come from this version's tokenizing, and not from anything that the user changed."""
    adapter = wanted.config["adapter"]
    template = wanted.config["chat_template"]
    is_adapters = bool(adapter and template) and (
        adapter == template or Path(adapter).resolve().is_relative_to(template)
    )
    adopts_template = is_adapters and stored.config.get("chat_template") is None
    explained = ["the content of the data", "the content of the evaluation data"]
    if adopts_template:
        explained.append(f"chat_template: None -> {template}")

    is_older = stored.place is None or adopts_template
    same_length = all(stored.config.get(key) == wanted.config[key] for key in ("max_steps", "num_train_epochs"))
    return is_older and same_length and bool(found) and set(found) <= set(explained)


def _refusal(run_dir: Path, stored: RunRecord, wanted: RunRecord, found: list[str]) -> InputError:
    hint = ""
    if wanted.total_steps < stored.total_steps:
        for earlier in stored.extensions:
            path = Checkpoints(run_dir).path(earlier.result_step)
            if not found and earlier.total_steps == wanted.total_steps and path.exists():
                hint = f" The adapter from before the run was extended is {path}."
        found = [*found, f"steps, from max_steps and num_train_epochs: {stored.total_steps} -> {wanted.total_steps}"]
    listed = "".join(f"  {difference}\n" for difference in found)
    return InputError(
        f"{run_dir} holds a run that differs from this one:\n{listed}"
        f"Undo the change to resume it, name another `output_dir`, or replace it with `overwrite: true`.{hint}"
    )


def how_to_start(run_dir: Path, wanted: RunRecord, overwrite: bool) -> Start:
    """Refuses whatever would lose a result or progress that `overwrite` has not given up."""
    stored = read_record(run_dir)
    has_result = (run_dir / WEIGHTS_FILE).exists()
    checkpoints = Checkpoints(run_dir)
    has_checkpoints = bool(checkpoints.steps())
    if stored is None or not (has_result or has_checkpoints):
        return Start.AFRESH

    found = differences(stored, wanted, run_dir)
    earlier_lengths = [earlier.total_steps for earlier in stored.extensions]
    if not found and not stored.finished and wanted.total_steps in earlier_lengths:
        return Start.TAKE_BACK

    # `overwrite` may have stood in its config all along, and so does not give this progress up.
    would_lose_progress = has_checkpoints and not stored.finished
    if (would_lose_progress or not overwrite) and _may_be_tokenized_anew(stored, wanted, found):
        raise InputError(
            f"{run_dir} holds a run of an earlier version of loratune, with these keys but other tokens. Either the "
            "data has changed, or this version tokenizes these rows differently. If the run started from an `adapter`, "
            "try it without `overwrite`. Otherwise go on with the version that began it, or name another `output_dir`, "
            f"with `adapter: {checkpoints.newest() or run_dir}` to keep what it has learnt."
        )

    is_same = not found and wanted.total_steps == stored.total_steps
    if overwrite and (stored.finished or not is_same or not checkpoints.any_is_whole()):
        return Start.AFRESH
    if found or wanted.total_steps < stored.total_steps:
        raise _refusal(run_dir, stored, wanted, found)
    if is_same and stored.finished and has_result:
        return Start.FINISHED
    if has_checkpoints:
        return Start.RESUME
    if stored.replaces:
        return Start.AFRESH
    raise InputError(
        f"The run in {run_dir} has no checkpoint left to continue from. "
        f"Name another `output_dir`, with `adapter: {run_dir}`."
    )
