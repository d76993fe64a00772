"""The search for races itself. The tests of offload and device_map run under it."""

import torch
from standin.races import finding_races


def copy_aside(waits_before, waits_after):
    """The races when a side stream reads the end of a tensor, whose memory is then used again."""
    side = torch.cuda.Stream()
    target = torch.empty(4, pin_memory=True)
    with finding_races() as races:
        source = torch.ones(8, device="cuda")
        if waits_before:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            target.copy_(source[4:], non_blocking=True)
        if waits_after:
            torch.cuda.current_stream().wait_stream(side)
        del source
        torch.zeros(8, device="cuda")
    return [race.split()[0] for race in races]


def test_an_early_read_and_an_early_reuse_are_found():
    assert copy_aside(waits_before=True, waits_after=True) == []
    assert copy_aside(waits_before=False, waits_after=True) == ["aten.copy_.default"]
    assert copy_aside(waits_before=True, waits_after=False) == ["aten.zeros.default"]
