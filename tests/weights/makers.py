"""Low-bit checkpoints that their makers' code packs, each beside the float checkpoint that the same code unpacks."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

GROUP = 32
BLOCK = [16, 32]
PROJECTION = re.compile(r"(_proj|\.w\d)\.weight$")


class Maker:
    """`pack` gives a weight's stored tensors, by the end of their keys, and the floats that they stand for."""

    def stem(self, key):
        return key.removesuffix("weight") if PROJECTION.search(key) else None


class TransformersFP8(Maker):
    def __init__(self, block, scale_fmt="float"):
        self.settings = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}

    def pack(self, weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**self.settings))
        packed = Fp8Quantize(quantizer).convert({"layer.weight": [weight]})
        parts = {key.removeprefix("layer."): tensor for key, tensor in packed.items()}
        floats = Fp8Dequantize(quantizer)._dequantize_one(parts["weight"], parts["weight_scale_inv"].float())
        return parts, floats


class GptOss(Maker):
    """transformers packs MXFP4 only on a GPU. Any bytes are valid codes, so these are random."""

    def __init__(self):
        skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        self.settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}

    def stem(self, key):
        return key if key.endswith("_proj") else None

    def pack(self, weight):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, columns, rows = weight.shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


class CompressedTensors(Maker):
    def __init__(self, stored_as, preset, **changes):
        self.stored_as, self.preset, self.changes = stored_as, preset, changes

    @property
    def scheme(self):
        from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

        scheme = preset_name_to_scheme(self.preset, ["Linear"])
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | self.changes)
        return scheme

    @property
    def settings(self):
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig(config_groups={"group_0": self.scheme}, format=self.stored_as, ignore=["lm_head"])
        return json.loads(json.dumps(config.model_dump(), default=str))

    @staticmethod
    def _sharing_a_scale(weight, arguments):
        """[*the scales' shape, values]"""
        if arguments.strategy == "tensor":
            return weight.view(1, -1)
        if arguments.strategy == "block":
            rows, columns = arguments.block_structure
            padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
            return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)
        return weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))

    def pack(self, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = self.scheme
        state = {"weight": weight}
        if scheme.weights.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        low, high = self._sharing_a_scale(weight, scheme.weights).aminmax(dim=-1)
        scale, zero = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
        compressor = BaseCompressor.get_value_from_registry(self.stored_as)
        parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        floats = compressor.decompress(parts, scheme)["weight"]
        return parts | {"input_scale": torch.ones(1)}, floats


class ModelOptNVFP4(CompressedTensors):
    """ModelOpt has the same codes and scales under other keys, and multiplies where compressed-tensors divides."""

    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}

    def pack(self, weight):
        # Its largest value makes the tensor's scale a power of two, whose inverse is exact.
        parts, floats = super().pack(weight.double().mul(448 * 6 / 4096).div(weight.abs().max()).float())
        renamed = {"weight": parts.pop("weight_packed"), "weight_scale_2": 1 / parts.pop("weight_global_scale")[0]}
        return parts | renamed, floats


def _int4_grid(weight):
    """A linear layer, with scales and zeros of [rows, groups]. Scales of few bits keep fp16 products exact."""
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    shape = (len(weight), weight.shape[1] // GROUP)
    return linear, torch.randint(20, 50, shape) / 1024, torch.randint(5, 12, shape)


class AWQ(Maker):
    def __init__(self):
        self.settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}

    def pack(self, weight):
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

        linear, scales, zeros = _int4_grid(weight)
        layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T, device="cpu")
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP).T.float()


class GPTQ(Maker):
    def __init__(self, version="gptq", desc_act=False):
        self.settings = dict(quant_method="gptq", bits=4, group_size=GROUP, checkpoint_format=version)
        self.settings["desc_act"] = desc_act

    def pack(self, weight):
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        module = qlinear_torch_zp if self.settings["checkpoint_format"] == "gptq" else qlinear_torch
        rows, columns = weight.shape
        layer = module.QuantLinear(4, GROUP, columns, rows, bias=False, g_idx=True)
        layer.device = "cpu"
        layer.pack_248_bits(*_int4_grid(weight), device="cpu")
        if self.settings["desc_act"]:
            layer.g_idx = layer.g_idx[torch.randperm(columns)]

        # With a g_idx its forward takes no more outputs than inputs, so it is given 32 rows at a time.
        floats = []
        for start in range(0, rows, 32):
            piece = module.QuantLinear(4, GROUP, columns, 32, bias=False, g_idx=True)
            piece.g_idx = layer.g_idx
            piece.qweight = layer.qweight[:, start : start + 32]
            piece.scales = layer.scales[:, start : start + 32]
            piece.qzeros = layer.qzeros[:, start // 8 : start // 8 + 4]
            floats.append(piece(torch.eye(columns)).T)
        return layer.state_dict(), torch.cat(floats)


MAKERS = {
    "fp8 by block": TransformersFP8(BLOCK),
    "fp8 by block, scales in e8m0": TransformersFP8(BLOCK, "ue8m0"),
    "fp8 by tensor": TransformersFP8(None),
    "compressed fp8 by tensor": CompressedTensors("float-quantized", "FP8"),
    "compressed fp8 by channel": CompressedTensors("float-quantized", "FP8_DYNAMIC"),
    "compressed fp8, ragged blocks": CompressedTensors("float-quantized", "FP8_BLOCK", block_structure=[40, 40]),
    "compressed int4": CompressedTensors("pack-quantized", "W4A16", group_size=GROUP),
    "compressed int4 with zeros": CompressedTensors("pack-quantized", "W4A16_ASYM", group_size=GROUP),
    "compressed int4 by channel": CompressedTensors("pack-quantized", "W4A16", strategy="channel", group_size=None),
    "nvfp4": CompressedTensors("nvfp4-pack-quantized", "NVFP4A16"),
    "modelopt nvfp4": ModelOptNVFP4("nvfp4-pack-quantized", "NVFP4A16"),
    "compressed mxfp4": CompressedTensors("mxfp4-pack-quantized", "MXFP4A16"),
    "mxfp4": GptOss(),
    "awq": AWQ(),
    "gptq": GPTQ(),
    "gptq v2": GPTQ("gptq_v2"),
    "gptq with desc_act": GPTQ(desc_act=True),
}


def publish(model, maker, folder, kept="layers.1.self_attn.o_proj"):
    """The folders of the packed model and of its floats. Keys with `kept` in them are not quantized."""
    torch.manual_seed(0)
    packed, floats = {}, {}
    for key, weight in load_file(f"{model}/model.safetensors").items():
        stem = maker.stem(key)
        if stem is None or kept in key:
            packed[key] = floats[key] = weight
            continue
        parts, unpacked = maker.pack(weight)
        packed |= {stem + end: part.contiguous() for end, part in parts.items()}
        floats[key] = unpacked.float().contiguous()
    for name, tensors in (("packed", packed), ("floats", floats)):
        shutil.copytree(model, folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    set_settings(folder / "packed", maker.settings)
    return str(folder / "packed"), str(folder / "floats")


def set_settings(model, settings):
    path = Path(model) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
