"""Python loads this at start-up, so the stand-in reaches worker processes too. It hooks torch and Triton on import."""

import os
import sys
from importlib.machinery import PathFinder

COMPUTING = os.environ.get("STANDIN_VALUES") == "1"


def hook_torch():
    if COMPUTING:
        from standin.torch_values import compute_torch_ops

        compute_torch_ops()
    else:
        from torch.distributed import Reducer

        # DDP sorts its buckets anew in step 2, by indices that it sends through the cards and would read as zeros.
        Reducer._rebuild_buckets = lambda reducer: False


def hook_triton():
    from standin.triton_products import count_triton_products

    count_triton_products()
    if COMPUTING:
        from standin.triton_values import interpret_triton

        interpret_triton()


class AfterImport:
    """An import finder that calls a hook once its library has been imported."""

    hooks = {"torch": hook_torch, "triton": hook_triton}

    def find_spec(self, name, path, target=None):
        if name not in self.hooks:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            self.hooks[name]()

        spec.loader.exec_module = execute_and_hook
        return spec


sys.meta_path.insert(0, AfterImport())
