"""Mixtures of experts against plain transformers + PEFT."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig

from loratune import FineTuner, InputError
from loratune.config import make_config
from loratune.kernels.grouped_lora import Groups, project_grouped
from loratune.kernels.support import assuming, cuda_support
from loratune.model.adapters import named_adapters, peft_settings
from loratune.model.network import Network
from loratune.model.spec import ModelSpec, plain_skeleton
from tests import reference
from tests.kernels.parity import frozen

FAMILIES = {
    "qwen3_moe": dict(num_experts=4, moe_intermediate_size=24, head_dim=16, norm_topk_prob=True),
    "mixtral": dict(num_local_experts=4),
    "gpt_oss": dict(num_local_experts=4, head_dim=16, sliding_window=16),
    "deepseek_v3": dict(n_routed_experts=4, moe_intermediate_size=24, n_group=2, topk_group=1, first_k_dense_replace=1)
    | dict(q_lora_rank=16, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16)
    | dict(num_key_value_heads=4),
}
ROWS = reference.token_rows()
# PEFT's all-linear does not reach gpt-oss's.
GPT_OSS_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]


def adapted_model(folder, family):
    """A tiny model, and an adapter that PEFT wrote for its linear layers, experts and routers."""
    model = reference.tiny_model(
        folder / "model", family, num_hidden_layers=2, num_experts_per_tok=2, **FAMILIES[family]
    )
    options = {"target_parameters": GPT_OSS_PARAMETERS} if family == "gpt_oss" else {}
    return {"model": model, "adapter": reference.moved_adapter(folder / "adapter", model, **options)}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {family: SimpleNamespace(**adapted_model(tmp_path_factory.mktemp(family), family)) for family in FAMILIES}


def network_for(model, **keys):
    config = make_config({"model": model, "lora_r": 4, "lora_alpha": 8} | keys)
    return Network(ModelSpec(config, AutoConfig.from_pretrained(model)))


def shapes(tensors):
    return {key: tensor.shape for key, tensor in tensors.items()}


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([ROWS[0]["input_ids"]]), use_cache=False).logits


@pytest.mark.parametrize("quantization", ["none", "int8", "fp8", "nf4"])
@pytest.mark.parametrize("on_card", [False, True])
def test_a_grouped_projection_is_each_experts_own(quantization, on_card):
    torch.manual_seed(0)
    count, rank, outputs, inputs = 5, 3, 24, 72
    stack = frozen(torch.randn(count * outputs, inputs), quantization)
    experts = torch.tensor([0, 0, 0, 2, 3, 3, 4])
    groups = Groups(experts, torch.tensor([0, 3, 3, 4, 6, 7]))
    biases = torch.randn(count, outputs)
    shapes = (len(experts), inputs), (count * rank, inputs), (outputs, rank * count)
    x, a, b = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grad = torch.randn(len(experts), outputs)

    weights = stack.matrix.tile(0, count * outputs, torch.float32).view(count, outputs, inputs)
    weights = weights + 0.5 * torch.einsum("ore,eri->eoi", b.view(outputs, rank, count), a.view(count, rank, inputs))
    expected = torch.einsum("ti,toi->to", x, weights[experts]) + biases[experts]
    two_experts_a_tile = replace(cuda_support((8, 9)), tile_elements=2 * outputs * inputs, cuda=on_card, int8=False)
    with assuming(two_experts_a_tile):
        actual = project_grouped(x, SimpleNamespace(matrix=stack.matrix), biases, groups, (a, b), 0.5)
        ours = actual, *torch.autograd.grad(actual, leaves, grad)

    tolerance = 1e-5 if on_card else {"int8": 2e-2, "fp8": 4e-2}.get(quantization, 1e-5)  # a CPU rounds the input too
    for own, theirs in zip(ours, (expected, *torch.autograd.grad(expected, leaves, grad)), strict=True):
        assert (own - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_saving_and_merging_match_peft(tiny, family, tmp_path):
    model, adapter = tiny[family].model, tiny[family].adapter
    expected = reference.peft_step(model, adapter, ROWS)
    assert any("experts.base_layer.lora_A" in key for key in expected[1])
    for strategy, devices in (("single", 1), ("offload", 1), ("device_map", 2)):
        keys = {"strategy": strategy, "devices": devices, "micro_batch_tokens": 80}
        ours = reference.our_step(model, adapter, ROWS, tmp_path / strategy, **keys)
        reference.assert_same_step(ours, expected)

    run = tmp_path / "single"
    saved = load_file(run / "adapter_model.safetensors")
    assert shapes(saved) == shapes(load_file(f"{adapter}/adapter_model.safetensors"))
    tuned = PeftModel.from_pretrained(reference.plain_model(model), run)
    assert all(torch.equal(value, saved[key]) for key, value in get_peft_model_state_dict(tuned).items())
    merged = reference.plain_model(FineTuner.load(run).merge(tmp_path / "merged"))
    assert (logits(merged) - logits(tuned)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, "all-linear") for family in FAMILIES),
        ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"]),
        ("deepseek_v3", ["gate_proj", "up_proj"]),
        ("mixtral", ["v_proj", "w2"]),
    ],
)
def test_targets_mean_what_they_do_in_peft(tiny, family, targets):
    model = tiny[family].model
    network = network_for(model, target_modules=targets)
    for config in (LoraConfig(r=4, lora_alpha=8, target_modules=targets), LoraConfig(**peft_settings(network))):
        theirs = get_peft_model_state_dict(get_peft_model(reference.plain_model(model), config))
        assert shapes(named_adapters(network)) == shapes(theirs)


@pytest.mark.parametrize("keys", [{"freeze_experts": True}, {"use_dora": True}, {"lora_dropout": 0.1}])
def test_keys_that_keep_experts_frozen(tiny, keys):
    model = tiny["qwen3_moe"].model
    (key,) = keys
    assert all(".self_attn." in name for name in named_adapters(network_for(model, **keys)))
    assert any("stay frozen" in note and key in note for note in FineTuner(model, max_length=32, **keys).plan().notes)
    with pytest.raises(InputError, match=f"Remove `{key}`"):
        network_for(model, target_modules=["experts.down_proj"], **keys)


def test_half_of_the_fused_projection_is_refused(tiny):
    with pytest.raises(InputError, match="Name both halves"):
        network_for(tiny["qwen3_moe"].model, target_modules=["gate_proj"])


@pytest.mark.parametrize("quantization", ["int8", "fp8", "nf4"])
def test_quantized_experts_train_from_a_new_adapter(tiny, quantization, tmp_path):
    def step(name, **keys):
        return reference.our_step(
            tiny["qwen3_moe"].model, None, ROWS, tmp_path / name, quantization=quantization, **keys
        )

    single = step("single")
    offloaded = step("offload", strategy="offload")
    assert all(gradient.any() for key, gradient in single[1].items() if "lora_B" in key)
    assert any(".experts." in key for key in single[1]) and reference.cosine(offloaded, single) > 0.999


def test_a_run_from_before_experts_were_adapted_opens_and_resumes(tiny, tmp_path):
    keys = dict(model=tiny["mixtral"].model, output_dir=tmp_path, batch_size=4, sample_replies=0)
    FineTuner(**keys, max_steps=1, freeze_experts=True).train(ROWS)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["config"]["freeze_experts"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    settings = tmp_path / "loratune.yaml"
    settings.write_text(settings.read_text().replace("freeze_experts: true\n", ""))
    assert "freeze_experts" not in settings.read_text()

    assert FineTuner.load(tmp_path).evaluate(ROWS)["eval_loss"] > 0
    for steps in (2, 3):
        FineTuner(**keys, max_steps=steps).train(ROWS)
    assert json.loads((tmp_path / "run.json").read_text())["total_steps"] == 3
    assert all(".self_attn." in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    with pytest.raises(InputError, match="freeze_experts: True -> False"):
        FineTuner(**keys, max_steps=4, freeze_experts=False).train(ROWS)


def test_the_fused_projection_follows_another_scale(tiny):
    model, adapter = tiny["qwen3_moe"].model, tiny["qwen3_moe"].adapter
    experts = FineTuner.load(adapter, model=model, lora_alpha=2).to_peft().base_model.model.model.layers[0].mlp.experts
    assert experts.scaling["default"] == experts.base_layer.scaling["default"] == 0.5


def test_a_skeleton_takes_no_memory_for_a_stack_larger_than_any_ram():
    sizes = dict(hidden_size=2**16, intermediate_size=2**20, num_local_experts=1024, num_hidden_layers=1, vocab_size=8)
    model_config = AutoConfig.for_model("mixtral", head_dim=8, **sizes)
    skeleton = plain_skeleton(ModelSpec(make_config({"model": "any"}), model_config))
    assert skeleton.model.layers[0].mlp.experts.gate_up_proj.shape == (1024, 2**21, 2**16)
    assert not any(buffer.is_meta for buffer in skeleton.buffers())
