"""Every use of a library's private name. tests/test_layers.py fails clearly when one moves."""

from typing import Any

import torch
from torch import Tensor


def int8_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch._int_mm(left, right)


def storage_users(tensor: Tensor) -> int:
    """A count that rises with each tensor that points to this one's memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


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
    return isinstance(tensor, torch._subclasses.FakeTensor)


def attention_implementation(model_config: Any) -> str:
    return model_config._attn_implementation


def set_attention_implementation(model_config: Any, name: str) -> None:
    """transformers' own setter declines, with a warning, for classes whose source it cannot inspect."""
    model_config._attn_implementation = name


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Parts of the names of parameters that transformers loads in fp32 when the rest is in `dtype`."""
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    return names | set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else names


def expert_gate(experts: Any) -> Any:
    return experts._apply_gate


def independent_sizes() -> Any:
    """A context in which torch.compile does not assume that sizes which happen to be equal will stay so."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def scale_all(tensors: list[Tensor], factor: float) -> None:
    """In place, and on a GPU in a few launches."""
    torch._foreach_mul_(tensors, factor)
