"""An op's values on the CPU. Most ops compute their own; these are the ones whose CPU version differs or is absent."""

import torch

from standin.attention import attention

PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}


def cpu_result(op, args, kwargs):
    """What `op` would give on a card, for arguments that are on the host. The caller casts it to the card's dtype."""
    name = op.overloadpacket.__name__
    if "attention" in name or "varlen_attn" in name:
        names = [argument.name for argument in op._schema.arguments]
        return attention(dict(zip(names, args, strict=False)) | kwargs)
    if name in PRODUCTS:
        return _product_in_fp32(op, args, kwargs)
    if name == "_int_mm":  # without VNNI, the CPU's own saturates
        return (args[0].double() @ args[1].double()).int()
    if name == "_scaled_mm":
        return args[0].float() @ args[1].float() * args[2] * args[3]
    if name == "log_sigmoid_backward":  # the CPU's reads a buffer that CUDA leaves empty
        return args[0] * torch.sigmoid(-args[1])
    if name in ("_softmax", "_log_softmax") and args[2]:  # half in and float out is CUDA's alone
        return op(args[0].float(), args[1], False)
    return op(*args, **kwargs)


def _product_in_fp32(op, args, kwargs):
    """As tensor cores accumulate. It serves `out_dtype` too, which the CPU lacks, and is quick on any CPU."""
    dtype = torch.promote_types(args[0].dtype, torch.float32)
    operands = [argument.to(dtype) for argument in args if isinstance(argument, torch.Tensor)]
    factors = {name: kwargs[name] for name in ("alpha", "beta") if name in kwargs}
    product = getattr(torch, op.overloadpacket.__name__.removesuffix("_"))
    return product(*operands, **factors)
