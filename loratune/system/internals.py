"""Every use of a library's private name. tests/system/test_internals.py fails clearly when one moves.

Libraries are imported late, since preparing data needs no torch.
"""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ORIGIN_KEY = "_name_or_path"  # in a transformers config: where it was read from
DERIVED_KEY = "_from_model_config"  # in a generation config: that config.json overrules it
FEATURE_TYPE_KEY = "_type"  # in the features that `datasets` stores in an Arrow schema


def int8_mm(left: Tensor, right: Tensor) -> Tensor:
    import torch

    return torch._int_mm(left, right)


def fp8_mm(left: Tensor, right: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    import torch

    return torch._scaled_mm(left, right, row_scales, column_scales, out_dtype=torch.bfloat16)


def softmax_backward(grad: Tensor, probabilities: Tensor) -> Tensor:
    import torch

    return torch._softmax_backward_data(grad, probabilities, -1, probabilities.dtype)


def storage_users(tensor: Tensor) -> int:
    """A count that rises with each tensor that points to this one's memory."""
    import torch

    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def empty_pinned_cache() -> None:
    """Unlock the pinned memory that no tensor uses, which `torch.cuda.empty_cache` leaves alone."""
    import torch

    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()


def checkpoint_offset(tensor: Tensor) -> int | None:
    """Where a tensor's storage starts in the .bin file from which it was loaded onto the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def dispatch_mode_class() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)


def needs_values(error: BaseException) -> bool:
    """Whether an op on fake tensors failed only because it had no values to read."""
    from torch._subclasses import fake_tensor

    return isinstance(error, fake_tensor.DataDependentOutputException | fake_tensor.DynamicOutputShapeException)


def attention_implementation(model_config: Any) -> str:
    return model_config._attn_implementation


def set_attention_implementation(model_config: Any, name: str) -> None:
    """transformers' own setter declines, with a warning, for classes whose source it cannot inspect."""
    model_config._attn_implementation = name


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Parts of the names of parameters that transformers loads in fp32 when the rest is in `dtype`."""
    import torch

    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    return names | set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else names


def undecorated_function(value: Any) -> Any:
    """The Python function under a modeling file's decorators, or None. The `kernels` package makes a module of one."""
    if type(value).__qualname__ == "_create_func_module.<locals>.Func":
        value = inspect.getclosurevars(type(value).forward).nonlocals["func"]
    return inspect.unwrap(value) if inspect.isfunction(value) else None


def expert_gate(experts: Any) -> Any:
    return experts._apply_gate


def peft_expert_targets(model_type: str) -> list[str]:
    """The target modules that PEFT takes to mean this type's stacked experts and router. `all-linear` has them all."""
    from peft.utils import transformers_weight_conversion as conversion

    family = conversion._MODEL_TO_CONVERSION_PATTERN.get(model_type, "")
    return list(conversion._MOE_TARGET_MODULE_MAPPING.get(family, ()))


def independent_sizes() -> Any:
    """A context in which torch.compile does not assume that sizes which happen to be equal will stay so."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def _alike(tensors: list[Tensor]) -> list[list[int]]:
    """The tensors' places, grouped by device and dtype. An op on a mixed list takes a launch for each tensor."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    return list(groups.values())


def scale_all(tensors: list[Tensor], factor: float) -> None:
    """In place, and on a GPU in a few launches."""
    import torch

    for group in _alike(tensors):
        torch._foreach_mul_([tensors[index] for index in group], factor)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In place, and on a GPU in a few launches."""
    import torch

    for group in _alike(targets):
        torch._foreach_copy_([targets[index] for index in group], [sources[index] for index in group])


def add_all(totals: list[Tensor], terms: list[Tensor]) -> None:
    """In place, and on a GPU in one launch. The tensors share a device."""
    import torch

    torch._foreach_add_(totals, terms)


def has_file(name: str, filename: str, revision: str | None) -> bool:
    """Whether transformers finds a file in a folder, in the download cache or on the Hub."""
    from transformers.utils import cached_file

    return bool(cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False))


def chat_environment() -> Any:
    """The sandboxed Jinja environment that apply_chat_template renders in."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template("").environment


def dataset_fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def collectives_joined(process_group: Any) -> int:
    """How many collectives this rank has started in a group."""
    return process_group._get_sequence_number_for_group()


def thread_frames() -> dict[int, Any]:
    """The innermost frame of each thread."""
    return sys._current_frames()
