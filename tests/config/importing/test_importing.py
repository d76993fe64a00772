"""Other tools' configs become what trains the same, or say why not."""

import json
from dataclasses import fields

import pytest
import yaml

from loratune import InputError
from loratune.config import make_config, resolve_objective
from loratune.config.foreign_keys import advice_for
from loratune.config.importing import convert, detect_tool

AXOLOTL = yaml.safe_load("""
base_model: owner/model
load_in_4bit: true
load_in_8bit: false
adapter: qlora
datasets:
  - {path: owner/chats, type: chat_template, split: "train[:20%]", field_messages: dialogue,
     message_property_mappings: {role: from, content: value}, roles_to_train: [gpt]}
val_set_size: 0.05
sequence_len: 4096
lora_r: 32
lora_alpha: 16
lora_target_linear: true
lora_target_modules: [q_proj]
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 2
optimizer: paged_adamw_8bit
learning_rate: 0.0003
warmup_ratio: 0.1
bf16: auto
wandb_project:
flash_attention: true
special_tokens: {pad_token: <pad>}
""")
LLAMA_FACTORY = yaml.safe_load("""
model_name_or_path: owner/model
do_train: true
dataset: plain, hub
template: llama3
output_dir: saves
overwrite_output_dir: true
""")
TRL = {"model_name_or_path": "owner/model", "dataset_name": "owner/chats", "use_peft": True}
AXOLOTL_DPO = AXOLOTL | {"rl": "dpo", "datasets": [{"path": "p.json", "type": "chatml.intel"}], "lora_dropout": 0.1}
AXOLOTL_KTO = AXOLOTL | {"rl": "kto", "datasets": [{"path": "k.json", "type": "llama3.ultra"}]}
LLAMA_FACTORY_DPO = LLAMA_FACTORY | {"stage": "dpo", "dataset": "pairs"}
LLAMA_FACTORY_KTO = LLAMA_FACTORY | {"stage": "kto", "dataset": "rated"}
REWARDS = {
    "reward_funcs": ["data.checks.is_right"],
    "num_generations": 4,
    "max_completion_length": 99,
    "use_vllm": True,
}
TRL_GRPO = TRL | REWARDS
AXOLOTL_GRPO = AXOLOTL | {"rl": "grpo", "datasets": [{"path": "q.json"}], "trl": REWARDS, "vllm": {"port": 8000}}
EACH_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
WITH_EXPERTS = {"lora_target_modules": ["q_proj"], "lora_target_parameters": ["mlp.experts.down_proj"]}
REGISTRY = {
    "plain": {"file_name": "plain.json"},
    "hub": {"hf_hub_url": "owner/rows", "subset": "en", "split": "train_sft"},
    "renamed": {"file_name": "r.json", "columns": {"prompt": "q", "response": "a", "system": "persona"}},
    "documents": {"file_name": "d.jsonl", "columns": {"prompt": "body"}},
    "pairs": {"file_name": "p.json", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
    "rated": {"file_name": "k.json", "formatting": "sharegpt", "columns": {"messages": "messages", "kto_tag": "ok"}},
    "odd_roles": {"file_name": "o.json", "formatting": "sharegpt", "tags": {"user_tag": "gpt"}},
}


@pytest.fixture(autouse=True)
def in_llama_factorys_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(REGISTRY))
    (tmp_path / "data/checks.py").write_text("raise SystemExit('converting runs no code')")


def drafted(given, devices=None):
    return convert(detect_tool(given), given, devices)


def converted(given, devices=None):
    draft = drafted(given, devices)
    assert draft.problems == {}
    config = make_config(draft.values())
    return {key: getattr(config, key) for key in config.model_fields_set}


def test_axolotl():
    assert converted(AXOLOTL, devices=3) == {
        "model": "owner/model",
        "quantization": "nf4",
        "dataset": "owner/chats::train[:20%]",
        "columns": {"messages": "dialogue"},
        "eval_fraction": 0.05,
        "max_length": 4096,
        "lora_r": 32,
        "lora_alpha": 16,
        "target_modules": ["all-linear"],
        "batch_size": 24,
        "num_train_epochs": 2,
        "optimizer": "adamw_8bit",
        "learning_rate": 3e-4,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.1,
    }


@pytest.mark.parametrize("given", [AXOLOTL, LLAMA_FACTORY])
def test_all_linear_says_that_it_reaches_experts(given):
    assert "freeze_experts" in drafted(given).settings["target_modules"].comment


def test_llama_factory_keeps_its_own_defaults():
    assert converted(LLAMA_FACTORY) == {
        "model": "owner/model",
        "dataset": ["data/plain.json", "owner/rows:en:train_sft"],
        "columns": {"prompt": "instruction", "completion": "output"},
        "max_length": 2048,
        "lora_r": 8,
        "lora_alpha": 16,
        "target_modules": ["all-linear"],
        "batch_size": 8,
        "num_train_epochs": 3,
        "learning_rate": 5e-5,
        "lr_scheduler_type": "linear",
        "warmup_steps": 0,
        "output_dir": "saves",
    }


def test_trls_defaults_are_the_installed_trls():
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    from trl import ModelConfig, SFTConfig

    theirs = {field.name: field.default for kind in (SFTConfig, ModelConfig) for field in fields(kind)}
    theirs["batch_size"] = theirs["per_device_train_batch_size"]
    theirs["target_modules"] = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING["llama"]
    ours = dict(make_config(drafted(TRL).values()))
    keys = "lora_r lora_alpha lora_dropout target_modules learning_rate lr_scheduler_type warmup_steps batch_size"
    keys += " num_train_epochs max_length weight_decay max_grad_norm seed"
    assert {key: ours[key] for key in keys.split()} == {key: theirs[key] for key in keys.split()}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (AXOLOTL | {"batch_size": 6}, {"batch_size": 6}),
        (AXOLOTL_GRPO, {"objective": "grpo", "rewards": ["data/checks.py:is_right"], "batch_size": 2}),
        (AXOLOTL_GRPO | {"rl_beta": 0.2, "lora_dropout": 0.1}, {"beta": 0.2, "lora_dropout": 0.1}),
        (AXOLOTL_GRPO | {"rl_beta": 0.2, "trl": REWARDS | {"beta": 0}}, {"beta": 0, "max_new_tokens": 99}),
        (TRL_GRPO | {"reward_weights": [2], "max_prompt_length": 50}, {"reward_weights": [2], "max_length": 50}),
        (TRL | WITH_EXPERTS, {"target_modules": ["q_proj", "mlp.experts.down_proj"]}),
        (AXOLOTL | {"lora_modules_to_save": ["lm_head", "model.norm"]}, {"modules_to_save": ["lm_head", "model.norm"]}),
        (LLAMA_FACTORY | {"additional_target": "wte, ln_f"}, {"modules_to_save": ["wte", "ln_f"]}),
        (AXOLOTL | {"ray_num_workers": 4}, {"batch_size": 32}),
        (AXOLOTL | {"lr_scheduler": "constant"}, {"lr_scheduler_type": "constant", "warmup_steps": 0}),
        (AXOLOTL | {"lr_scheduler": "constant_with_warmup"}, {"lr_scheduler_type": "constant", "warmup_steps": 0.1}),
        (AXOLOTL | {"warmup_steps": 10}, {"warmup_steps": 10}),
        (AXOLOTL | {"warmup_ratio": None}, {"warmup_steps": 0.03}),
        (AXOLOTL | {"lora_target_modules": ["lm_head"]}, {"target_modules": ["all-linear", "lm_head"]}),
        (AXOLOTL | {"lora_target_linear": False}, {"target_modules": ["q_proj"]}),
        (AXOLOTL | {"tokens": ["a, b"], "use_wandb": True}, {"new_tokens": ["a, b"], "report_to": ["wandb"]}),
        (
            AXOLOTL | {"datasets": [{"path": "json", "data_files": ["a.json", "b.json"], "type": "completion"}]},
            {"dataset": ["a.json", "b.json"], "columns": {"text": "text"}},
        ),
        (
            AXOLOTL | {"datasets": [{"path": "a.csv", "type": {"field_instruction": "q", "field_output": "a"}}]},
            {"dataset": "a.csv", "columns": {"prompt": "q", "completion": "a"}},
        ),
        (
            AXOLOTL | {"val_set_size": 0, "test_datasets": [AXOLOTL["datasets"][0] | {"split": "train"}]},
            {"eval_dataset": "owner/chats::train"},
        ),
        (LLAMA_FACTORY | {"dataset": "renamed"}, {"columns": {"prompt": "q", "completion": "a", "system": "persona"}}),
        (LLAMA_FACTORY | {"dataset": "documents", "stage": "pt"}, {"columns": {"text": "body"}}),
        (LLAMA_FACTORY | {"lora_rank": 4, "max_samples": 10}, {"lora_alpha": 8, "max_examples": 20}),
        (LLAMA_FACTORY | {"quantization_bit": 8, "fp16": True}, {"quantization": "int8", "dtype": "fp16"}),
        (TRL | {"eval_strategy": "steps", "eval_steps": 50}, {"eval_dataset": "owner/chats::test", "eval_steps": 50}),
        (TRL | {"max_seq_length": 300, "max_steps": -1}, {"max_length": 300, "max_steps": None}),
        (TRL | {"hub_model_id": "me/mine"}, {"hub_model_id": None}),
        (TRL | {"hub_model_id": "me/mine", "push_to_hub": True}, {"hub_model_id": "me/mine"}),
        (TRL | {"adam_beta2": 0.95, "adam_epsilon": 1e-6}, {"adam_beta2": 0.95, "adam_epsilon": 1e-6}),
        (TRL | EACH_EPOCH, {"eval_steps": "epoch", "save_steps": "epoch", "load_best_model_at_end": True}),
        (
            AXOLOTL | {"early_stopping_patience": 3, "eval_steps": 10, "save_steps": 10},
            {"early_stopping_patience": 3, "load_best_model_at_end": True},
        ),
        (AXOLOTL_DPO | {"early_stopping_patience": 3}, {"early_stopping_patience": None}),
        (
            LLAMA_FACTORY_DPO | {"metric_for_best_model": "eval_rewards/accuracies", "greater_is_better": True},
            {"metric_for_best_model": "eval_reward_accuracy"},
        ),
        (
            AXOLOTL_DPO | {"rl_beta": 0.3, "orpo_alpha": 0.2, "simpo_gamma": 1, "dpo_loss_type": ["sigmoid"]},
            {"objective": "dpo", "beta": 0.3, "gamma": None, "lora_dropout": 0},
        ),
        (AXOLOTL_DPO | {"rl": "orpo", "orpo_alpha": 0.2}, {"objective": "orpo", "beta": 0.2}),
        (AXOLOTL_DPO | {"rl": "simpo", "simpo_gamma": 1}, {"beta": 0.1, "gamma": 1, "sft_weight": 1}),
        (
            AXOLOTL_DPO | {"datasets": [{"path": "p.json", "type": "chat_template.default", "field_chosen": "good"}]},
            {"columns": {"messages": "messages", "chosen": "good", "rejected": "rejected"}},
        ),
        (
            AXOLOTL_KTO | {"kto_desirable_weight": 0.2},
            {"desirable_weight": 0.2, "columns": {"prompt": "prompt", "completion": "completion", "label": "label"}},
        ),
        (
            LLAMA_FACTORY_DPO | {"pref_ftx": 0.5, "dpo_label_smoothing": 0.1},
            {"sft_weight": 0.5, "label_smoothing": 0.1, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
        ),
        (LLAMA_FACTORY_DPO | {"pref_loss": "simpo"}, {"objective": "simpo", "beta": 0.1, "sft_weight": None}),
        (LLAMA_FACTORY_DPO | {"pref_loss": "orpo", "pref_beta": 0.2}, {"objective": "orpo", "beta": 0.2}),
        (
            LLAMA_FACTORY_KTO | {"kto_rejected_weight": 2},
            {"objective": "kto", "undesirable_weight": 2, "columns": {"messages": "messages", "label": "ok"}},
        ),
        (TRL, {"objective": "sft"}),
        (TRL | {"loss_type": ["sigmoid"], "beta": 0.2}, {"objective": "dpo", "beta": 0.2, "lora_dropout": 0}),
        (TRL | {"desirable_weight": 2, "disable_dropout": False}, {"objective": "kto", "lora_dropout": 0.05}),
    ],
)
def test_values_that_are_worked_out(given, expected):
    values = converted(given)
    assert {key: values.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        (AXOLOTL | {"rl": "ebft", "train_on_inputs": True, "new_idea": False}, "rl train_on_inputs new_idea"),
        (AXOLOTL | {"adapter": None, "optimizer": "lion_8bit"}, "adapter optimizer"),
        (AXOLOTL | {"val_set_size": 200, "sequence_len": "long"}, "val_set_size sequence_len"),
        (AXOLOTL | {"micro_batch_size": "inf", "special_tokens": "x"}, "micro_batch_size special_tokens"),
        (AXOLOTL | {"lora_target_linear": False, "lora_target_modules": r"layers.[\d]+"}, "lora_target_modules"),
        (AXOLOTL | WITH_EXPERTS, "lora_target_parameters"),
        (AXOLOTL | {"plugins": ["axolotl.integrations.kd.KDPlugin"]}, "plugins"),
        (AXOLOTL | {"datasets": [{"path": "a.json", "type": "chat_template", "roles_to_train": ["user"]}]}, "datasets"),
        (AXOLOTL | {"datasets": [{"path": "a.json", "type": "alpaca", "split": "train[:5%]"}]}, "datasets"),
        (AXOLOTL | {"datasets": [{"path": "a.json", "type": {"system_prompt": "Be brief."}}]}, "datasets"),
        (LLAMA_FACTORY | {"stage": "rm", "dataset": "pairs"}, "stage dataset"),
        (LLAMA_FACTORY | {"dataset": "plain,renamed", "do_train": None}, "dataset do_train"),
        (LLAMA_FACTORY | {"dataset": "odd_roles", "finetuning_type": "full"}, "dataset finetuning_type"),
        (LLAMA_FACTORY | {"dataset": "absent", "loraplus_lr_ratio": 16}, "dataset loraplus_lr_ratio"),
        (LLAMA_FACTORY | {"dataset_dir": "elsewhere", "mask_history": True}, "dataset mask_history"),
        (TRL | {"use_peft": None, "completion_only_loss": False}, "use_peft completion_only_loss"),
        (TRL | {"neftune_noise_alpha": 5, "loss_type": "dft"}, "neftune_noise_alpha loss_type"),
        (TRL | {"beta": 0.1, "lora_modules_to_save": ["lm_head", "score"]}, "beta lora_modules_to_save"),
        (TRL | {"loss_type": ["sigmoid", "sft"], "sync_ref_model": True}, "loss_type sync_ref_model"),
        (TRL | {"loss_type": "sigmoid", "cpo_alpha": 1, "label_smoothing": 0.1}, "cpo_alpha label_smoothing"),
        (TRL | EACH_EPOCH | {"eval_strategy": "steps", "eval_steps": 0.1}, "load_best_model_at_end"),
        (TRL | {"metric_for_best_model": "bleu", "greater_is_better": 0}, "metric_for_best_model greater_is_better"),
        (AXOLOTL_DPO | {"dpo_loss_type": ["hinge"], "dpo_use_weighting": True}, "dpo_loss_type dpo_use_weighting"),
        (TRL_GRPO | {"loss_type": "dr_grpo", "top_p": 0.9, "num_iterations": 2}, "loss_type top_p num_iterations"),
        (TRL_GRPO | {"reward_funcs": ["accuracy_reward"], "scale_rewards": False}, "reward_funcs scale_rewards"),
        (AXOLOTL_GRPO | {"trl": {"num_generations": 3}}, "reward_funcs micro_batch_size"),
        (AXOLOTL_GRPO | {"datasets": [{"path": "q.json", "type": "rewards.transform"}]}, "datasets"),
        (AXOLOTL_DPO | {"rl": "ipo"}, "rl datasets"),
        (AXOLOTL | {"rl": "dpo"}, "datasets"),
        (LLAMA_FACTORY_DPO | {"pref_loss": "hinge", "ref_model": "other"}, "pref_loss ref_model"),
        (LLAMA_FACTORY_DPO | {"adapter_name_or_path": "sft", "ld_alpha": 0}, "adapter_name_or_path ld_alpha"),
        (LLAMA_FACTORY_KTO | {"pref_ftx": 0.5, "dataset": "plain"}, "pref_ftx dataset"),
        (LLAMA_FACTORY | {"dataset": "rated"}, "dataset"),
    ],
)
def test_each_key_that_would_change_the_result_is_a_problem(given, keys):
    assert set(drafted(given).problems) == set(keys.split())


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        (AXOLOTL, "excess_length_strategy"),
        (AXOLOTL | {"excess_length_strategy": "truncate", "deepspeed": "zero3.json"}, "micro_batch_size"),
        (AXOLOTL | {"datasets": [{"path": "a.json", "type": "alpaca"}]}, "excess_length_strategy datasets"),
        (LLAMA_FACTORY | {"max_samples": 10}, "template max_samples"),
        (TRL, "assistant_only_loss"),
        (AXOLOTL_DPO | {"rl": "orpo"}, "excess_length_strategy datasets rl"),
        (LLAMA_FACTORY_KTO, "template stage"),
        (TRL | {"assistant_only_loss": True, "max_length": None}, "max_length"),
    ],
)
def test_differences_are_said_also_where_they_come_from_defaults(given, keys):
    assert set(drafted(given).differences) == set(keys.split())


@pytest.mark.parametrize("given", [AXOLOTL, LLAMA_FACTORY, TRL, AXOLOTL_DPO, LLAMA_FACTORY_KTO])
def test_every_key_is_accounted_for(given):
    draft = drafted(given)
    sources = {setting.source for setting in draft.settings.values()}
    assert set(given) <= sources | set(draft.folded) | set(draft.dropped) | set(draft.differences)


@pytest.mark.parametrize("loss_type", ["sigmoid", "simpo", "kto"])
def test_trls_preference_defaults_are_the_installed_trls(loss_type):
    from trl import DPOConfig, KTOConfig
    from trl.experimental.cpo import CPOConfig

    kind = {"sigmoid": DPOConfig, "simpo": CPOConfig, "kto": KTOConfig}[loss_type]
    theirs = {field.name: field.default for field in fields(kind)}
    ours = resolve_objective(make_config(drafted(TRL | {"loss_type": loss_type}).values()), rows_are_pairs=True)
    assert (ours.learning_rate, ours.beta, ours.max_length) == (
        theirs["learning_rate"],
        theirs["beta"],
        theirs["max_length"],
    )
    assert (ours.sft_weight, ours.gamma) == (theirs.get("cpo_alpha", 0), theirs.get("simpo_gamma", 0.5))
    assert theirs["disable_dropout"] and ours.lora_dropout == 0


def test_trls_grpo_defaults_are_the_installed_trls():
    from trl import GRPOConfig

    theirs = {field.name: field.default for field in fields(GRPOConfig)}
    given = TRL | {"reward_funcs": REWARDS["reward_funcs"]}
    ours = resolve_objective(make_config(drafted(given).values()), rows_are_pairs=False)
    for key in ("learning_rate", "beta", "temperature", "num_generations"):
        assert getattr(ours, key) == theirs[key]
    assert ours.max_new_tokens == theirs["max_completion_length"]
    assert ours.batch_size * ours.num_generations == theirs["per_device_train_batch_size"]
    assert not theirs["disable_dropout"] and ours.lora_dropout == 0.05

    # Every default that changes the loss is one that converts.
    of_the_loss = "loss_type scale_rewards multi_objective_aggregation importance_sampling_level top_p top_k epsilon"
    of_the_loss += " num_iterations use_bias_correction_kl mask_truncated_completions top_entropy_quantile entropy_coef"
    assert drafted(given | {key: theirs[key] for key in of_the_loss.split()}).problems == {}


def test_training_on_their_config_reports_every_key_at_once():
    with pytest.raises(InputError, match=r"(?s)config for Axolotl.*loratune init --from FILE") as caught:
        make_config(AXOLOTL | {"hub_token": "hf_secret", "relora": True})
    lines = {line.split("`")[1]: line for line in str(caught.value).splitlines()[1:-1]}
    assert set(AXOLOTL) - set(lines) == {"lora_r", "lora_alpha", "learning_rate", "wandb_project"}
    assert "becomes `max_length`" in lines["sequence_len"] and "cannot be converted" in lines["relora"]
    assert "hf_secret" not in str(caught.value)


@pytest.mark.parametrize("key", ["save_only_model", "eval_sample_packing", "lora_mlp_kernel", "dataloader_num_workers"])
def test_another_tools_key_is_not_taken_for_a_misspelling(key):
    assert advice_for(key).startswith("Remove it: ")
