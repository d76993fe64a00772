"""Published low-bit checkpoints, against their makers' code and against PEFT on the weights that it unpacks."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from sweep_models import moved_network, plain_network

from loratune import FineTuner, InputError
from tests import reference
from tests.steering import edit_plans
from tests.weights.makers import MAKERS, publish, set_settings

SIZES = {
    "llama": {},
    "qwen3_moe": dict(num_experts=12, num_experts_per_tok=2, moe_intermediate_size=32),
    "mixtral": dict(num_local_experts=3),
    "gpt_oss": dict(num_local_experts=4, num_experts_per_tok=2, head_dim=16),
}
DENSE = [("llama", name) for name in MAKERS if name != "mxfp4"]
MIXTURES = [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8 by block"), ("qwen3_moe", "nvfp4"), ("mixtral", "awq")]
TARGETS = ["q_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    originals = {}

    def published(kind, name, **options):
        if kind not in originals:
            folder = tmp_path_factory.mktemp(kind)
            originals[kind] = reference.tiny_model(
                folder, kind, intermediate_size=96, num_hidden_layers=2, **SIZES[kind]
            )
        return publish(originals[kind], MAKERS[name], tmp_path_factory.mktemp("published"), **options)

    return published


def layer_weights(network):
    return [frozen for block in network.layer_blocks for frozen in block.frozen_weights]


def edit_tensors(model, edit):
    path = Path(model) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize(("kind", "name"), DENSE + MIXTURES)
def test_weights_equal_the_makers_and_stay_packed(published, kind, name):
    packed, floats = published(kind, name)
    expected = reference.plain_model(floats).state_dict()
    dtype = torch.bfloat16 if "nvfp4" in name else torch.float32  # which compressed-tensors rounds NVFP4 to
    network, _ = moved_network(packed)
    for frozen in layer_weights(network):
        matrix = frozen.matrix
        weight = expected[frozen.name].mT if frozen.transposed else expected[frozen.name]
        weight = weight.reshape(matrix.rows, matrix.columns).to(dtype)
        assert torch.equal(matrix.tile(0, matrix.rows, dtype), weight), frozen.name
        if matrix.rows > 9:
            assert torch.equal(matrix.slice(3, 9).tile(1, 5, dtype), weight[4:8]), frozen.name

        in_floats = "self_attn" in frozen.name if name == "mxfp4" else "1.self_attn.o_proj" in frozen.name
        if not in_floats and "_proj" in frozen.name:
            assert frozen.format.nbytes <= weight.numel() * (1.25 if "fp8" in name else 0.9), frozen.name


@pytest.mark.parametrize(
    ("kind", "name", "strategy"),
    [
        ("llama", "gptq with desc_act", "single"),
        ("llama", "nvfp4", "single"),
        ("gpt_oss", "mxfp4", "offload"),
        ("qwen3_moe", "fp8 by block", "single"),
        ("mixtral", "awq", "device_map"),
    ],
)
def test_a_step_and_its_merge_match_peft(published, tmp_path, monkeypatch, kind, name, strategy):
    packed, floats = published(kind, name)
    if name == "nvfp4":
        unround_nvfp4(packed, floats)
    rows = reference.token_rows((21, 9, 14))
    experts = None if kind == "llama" else ["experts.gate_up_proj", "experts.down_proj"]
    adapter = reference.moved_adapter(tmp_path / "adapter", floats, target_modules=TARGETS, target_parameters=experts)
    if strategy == "offload":
        edit_plans(monkeypatch, {"layer_homes": ["disk", "host"]})
    keys = dict(strategy=strategy, devices=2 if strategy == "device_map" else 1, offload_dir=tmp_path / "cache")
    ours = reference.our_step(packed, adapter, rows, tmp_path / "out", **keys)
    reference.assert_same_step(ours, reference.peft_step(floats, adapter, rows))

    FineTuner.load(tmp_path / "out").merge(tmp_path / "merged")
    assert set(load_file(tmp_path / "merged/model.safetensors")) == set(load_file(f"{floats}/model.safetensors"))
    expected = PeftModel.from_pretrained(reference.plain_model(floats), tmp_path / "out").merge_and_unload()
    torch.testing.assert_close(reference.plain_model(tmp_path / "merged").state_dict(), expected.state_dict())


def unround_nvfp4(packed, floats):
    """compressed-tensors' decompressor ends in bf16. Its own steps, in fp32, give what an fp32 run trains on."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    stored = load_file(f"{packed}/model.safetensors")

    def edit(tensors):
        for key in [key for key in tensors if f"{key}_packed" in stored]:
            values = unpack_fp4_from_uint8(stored[f"{key}_packed"], *tensors[key].shape).float()
            options = dict(args=MAKERS["nvfp4"].scheme.weights, global_scale=stored[f"{key}_global_scale"])
            tensors[key] = dequantize(values, stored[f"{key}_scale"].float(), **options)

    edit_tensors(floats, edit)


def test_a_16_bit_checkpoint_merges_to_16_bits(tmp_path):
    model = reference.tiny_model(tmp_path / "model", dtype=torch.bfloat16, intermediate_size=96, num_hidden_layers=2)
    packed, floats = publish(model, MAKERS["fp8 by block"], tmp_path)
    adapter = reference.moved_adapter(tmp_path / "adapter", floats)
    FineTuner(packed, adapter=adapter).merge(tmp_path / "merged")
    assert {tensor.dtype for tensor in load_file(tmp_path / "merged/model.safetensors").values()} == {torch.bfloat16}
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()


def test_with_no_weights_the_configs_list_says_what_is_packed(published):
    packed, _ = published("gpt_oss", "mxfp4")
    with_weights = [frozen.format for frozen in layer_weights(plain_network(packed))]
    (Path(packed) / "model.safetensors").unlink()
    assert [frozen.format for frozen in layer_weights(plain_network(packed))] == with_weights


def compressed(stored_as="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int", "group_size": 32} | weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 8}, r"GPTQ \(bits: 8\)"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format: marlin"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "awq", "version": "gemv"}, r"AWQ \(version: gemv\)"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt: e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "blocks of"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, r"ModelOpt \(quant_algo: nvfp4_awq\)"),
        (compressed("int-quantized"), "int-quantized"),
        (compressed(num_bits=8), "num_bits: 8"),
        (compressed(actorder="group"), "actorder: group"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(tmp_path, settings, named):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    set_settings(tmp_path, settings)
    with pytest.raises(InputError, match=f"{named}.*does not read. Use the unquantized"):
        plain_network(str(tmp_path))


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("awq", lambda tensors: tensors.pop(f"{UP}.qzeros"), "lacks the zeros of"),
        ("awq", lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(96)}), "act.scales"),
        ("awq", lambda tensors: tensors.update({f"{UP}.scales": torch.ones(1, 96)}), r"describes .* \(2, 96\)"),
        ("fp8 by block", lambda tensors: tensors.pop(f"{UP}.weight_scale_inv"), "F8_E4M3 weights.*no scales"),
        ("gptq", lambda tensors: tensors[f"{UP}.g_idx"][:1].fill_(1), "g_idx is out of order"),
        ("gptq", lambda tensors: tensors[f"{UP}.qzeros"].fill_(-1), "a zero point"),
    ],
)
def test_files_that_their_config_does_not_describe(published, name, edit, message):
    packed, _ = published("llama", name)
    edit_tensors(packed, edit)
    with pytest.raises(InputError, match=message):
        moved_network(packed)


@pytest.mark.parametrize(
    ("name", "kept", "message"), [("gptq with desc_act", "lm_head", "desc_act"), ("awq", "experts.1.", "in floats")]
)
def test_experts_that_cannot_be_stacked(published, name, kept, message):
    with pytest.raises(InputError, match=f"cannot stay in int4.*{message}"):
        moved_network(published("mixtral", name, kept=kept)[0])


def test_fp8_by_channel_takes_fp8_products_as_it_is(published, tmp_path):
    packed, floats = published("llama", "compressed fp8 by channel", kept="lm_head")
    rows = reference.token_rows((21, 9))
    adapter = reference.moved_adapter(tmp_path / "adapter", floats)
    ours = reference.our_step(packed, adapter, rows, tmp_path / "out", quantization="fp8")
    assert 0.97 < reference.cosine(ours, reference.peft_step(floats, adapter, rows)) < 0.9999
    with pytest.raises(InputError, match=r"already \(e4m3-g32\), so it cannot become fp8"):
        plain_network(published("llama", "fp8 by block")[0], quantization="fp8")


def test_it_is_not_quantized_again(published):
    with pytest.raises(InputError, match=r"quantized already \(int4-g32\), so it cannot become nf4"):
        plain_network(published("llama", "awq")[0], quantization="nf4")
