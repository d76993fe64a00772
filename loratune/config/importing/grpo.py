"""The keys of TRL's GRPO trainer, which Axolotl has in its `trl` section. They apply only to that objective."""

from dataclasses import dataclass
from pathlib import Path

from loratune.config.importing import preferences, trainer
from loratune.config.importing.draft import Draft, NoEquivalent, Rule, Setting, Value, as_names, as_number
from loratune.config.importing.rules import Becomes, Differs, Dropped, PartOf, Refused

NO_LIMIT = "a reply is cut at `max_new_tokens`, where theirs has no limit"
_SAMPLING = Dropped("replies are sampled from the weights in training, with no server")
_PLAIN_SAMPLING = "loratune samples from the whole distribution, at `temperature`. Remove it to do so."
_PLAIN_LOSS = "loratune has GRPO only as TRL's defaults define it. Remove it to train so."
_ONE_UPDATE = "loratune samples anew for each update. Remove it to do so."


@dataclass(frozen=True)
class PromptsAStep:
    """Their batch counts replies, and ours prompts. `replies` is the rule that sets `batch_size` to theirs."""

    replies: Rule

    def __call__(self, draft: Draft, key: str, value: Value) -> None:
        self.replies(draft, key, value)
        theirs = draft.settings["batch_size"]
        replies = int(str(theirs.value))
        group = int(as_number("num_generations", draft.given["num_generations"]))
        if group < 1 or replies % group:
            raise NoEquivalent(
                f"a step's {replies} replies are not whole groups of `num_generations`. Pass --devices, or correct it."
            )
        comment = f"prompts: {theirs.comment} / num_generations {group}"
        draft.settings["batch_size"] = Setting(str(replies // group), theirs.source, comment)


def _function(name: str) -> str:
    """From an import path to a file and its function. Nothing is imported."""
    module, _, function = name.rpartition(".")
    file = f"{module.replace('.', '/')}.py"
    if not module or not Path(file).is_file():
        raise NoEquivalent(
            f"{name} is not a function in a file of this folder. Define or import it in a rewards.py here, and write "
            f"rewards.{function}."
        )
    return f"{file}:{function}"


def _reward_funcs(draft: Draft, key: str, value: Value) -> None:
    if not value:
        raise NoEquivalent("GRPO learns from functions, and none is named. Write them as [file.function].")
    draft.settings["rewards"] = Setting([_function(name) for name in as_names(value)], key)
    draft.differences["prompt"] = (
        "one that is a text goes through the chat template, unless you add `columns: {text: prompt}`, and one over "
        "`max_length` is left out and counted"
    )


def _max_completion_length(draft: Draft, key: str, value: Value) -> None:
    draft.settings["max_new_tokens"] = Setting(value, key)
    if key in draft.empty:
        draft.differences[key] = NO_LIMIT


DEFAULTS: dict[str, Value] = {
    "reward_funcs": [],
    "num_generations": "8",
    "max_completion_length": "512",
    "disable_dropout": "false",
}

RULES: dict[str, Rule] = {
    # Rewards
    "reward_funcs": _reward_funcs,
    "reward_weights": Becomes("reward_weights"),
    "reward_model_name_or_path": Refused("loratune runs no reward model. Call it from a function in `reward_funcs`."),
    "reward_num_workers": Dropped("reward functions run in the process that trains"),
    # Sampling
    "num_generations": Becomes("num_generations"),
    "num_generations_eval": Dropped("an evaluation samples `num_generations` replies too"),
    "max_prompt_length": Becomes("max_length"),
    "max_completion_length": _max_completion_length,
    "temperature": Becomes("temperature"),
    "use_vllm vllm vllm_* *transformers_continuous_batching* cache_implementation ds3_gather_for_generation": _SAMPLING,
    "use_data_producer prefetch_depth streaming_partial_batch streaming_min_groups": _SAMPLING,
    "async_prefetch": Differs("replies are sampled from the current weights, where theirs are a step or more behind"),
    "top_p repetition_penalty": Refused(_PLAIN_SAMPLING, neutral=("1",)),
    "top_k": Refused(_PLAIN_SAMPLING, neutral=("0", "-1")),
    "min_p generation_kwargs vllm_*_regex": Refused(_PLAIN_SAMPLING),
    "rollout_func max_tool_calling_iterations": Refused("loratune samples one reply, and calls no tools. Remove it."),
    # The update
    "beta": Becomes("beta"),
    "disable_dropout": PartOf("lora_dropout"),
    "num_iterations reroll_start_fraction": Refused(_ONE_UPDATE, neutral=("1",)),
    "generation_batch_size steps_per_generation replay_buffer_size": Refused(_ONE_UPDATE),
    "replay_recompute_logps reroll_max_groups": Dropped("no reply is kept for a later step"),
    "epsilon epsilon_high delta": Dropped("replies are used for one update, so nothing is clipped"),
    "loss_type": Refused(_PLAIN_LOSS, neutral=("dapo",)),
    "scale_rewards": Refused(_PLAIN_LOSS, neutral=("group", "true")),
    "multi_objective_aggregation": Refused(_PLAIN_LOSS, neutral=("sum_then_normalize",)),
    "importance_sampling_level": Refused(_PLAIN_LOSS, neutral=("token",)),
    "top_entropy_quantile": Refused(_PLAIN_LOSS, neutral=("1",)),
    "use_bias_correction_kl": Refused(_PLAIN_LOSS, neutral=("true",)),
    "mask_truncated_completions entropy_* use_adaptive_entropy off_policy_mask_threshold": Refused(_PLAIN_LOSS),
    "sync_ref_model ref_model_*": preferences.OTHER_REFERENCE,
    "use_liger_loss cast_lm_head_to_fp32 skip_zero_advantage_batches": trainer.KERNELS,
    "log_completions* log_unique_prompts log_multimodal num_completions_to_print": Dropped(
        "report.html shows replies with their rewards"
    ),
}
