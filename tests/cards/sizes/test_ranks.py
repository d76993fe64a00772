"""Several ranks with no values."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def test_ddp_gets_past_its_second_step():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer = torch.nn.Linear(8, 8, device="cuda")
        replica = DistributedDataParallel(layer, init_sync=False, gradient_as_bucket_view=True)
        for _ in range(3):
            replica(torch.ones(8, device="cuda")).sum().backward()
    finally:
        dist.destroy_process_group()
    assert layer.weight.grad.untyped_storage().data_ptr() == layer.bias.grad.untyped_storage().data_ptr()
