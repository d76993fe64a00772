"""Counts Triton's launches by kernel, and adds the products inside them to `counts.flops`.

The driver cannot see into a kernel, so each kernel that multiplies matrices needs a formula in `product_flops`. One
that has none is named in `uncounted_kernels`: a figure that falls because the counter went blind is no gain.
"""

from collections import Counter

from standin.counters import counts


def _int8_forward(arguments):
    return 2 * arguments["tokens"] * arguments["width"] * (arguments["depth"] + arguments["rank"])


def _plain_product(arguments):
    return 2 * arguments["tokens"] * arguments["width"] * arguments["depth"]


def _int8_rotation(arguments):
    if not arguments["ROTATE"]:
        return 0
    passes = 2  # one finds a row's scale, and one rounds it
    return passes * 2 * arguments["codes"].numel() * len(arguments["factor"])


def _grouped(arguments):
    """A launch may take some of the groups. They are counted as even, since their bounds may have no values."""
    all_groups = arguments["bounds"].untyped_storage().nbytes() // 4 - 1
    rows = len(arguments["x"]) * arguments["groups"] // all_groups
    return 2 * rows * arguments["depth"] * arguments["width"]


def _grouped_outer(arguments):
    return 2 * len(arguments["left"]) * arguments["height"] * arguments["width"]


# From a kernel's "module.function" to a function of its arguments by name. A caller may add to it.
product_flops = {
    "loratune.kernels.cuda.grouped._product": _grouped,
    "loratune.kernels.cuda.grouped._packed_product": _grouped,
    "loratune.kernels.cuda.grouped._outer_product": _grouped_outer,
    "loratune.kernels.cuda.int8._forward": _int8_forward,
    "loratune.kernels.cuda.int8._backward": _plain_product,
    "loratune.kernels.cuda.int8._quantize": _int8_rotation,
    "loratune.kernels.cuda.low_bit._few_rows": _plain_product,
}
uncounted_kernels = set()
triton_launches = Counter()  # by "module.function"


def count_triton_products():
    from triton.runtime.jit import JITFunction

    launch = JITFunction.run

    def launch_and_count(kernel, *args, grid, warmup, **kwargs):
        compiled = launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if warmup:
            return compiled
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        triton_launches[name] += 1
        if name in product_flops:
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            counts.flops += product_flops[name](arguments)
        elif "tt.dot" in compiled.asm["ttir"]:
            uncounted_kernels.add(name)
        return compiled

    JITFunction.run = launch_and_count
