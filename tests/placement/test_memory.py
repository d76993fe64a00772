"""When the heap's holes are given back."""

from types import SimpleNamespace
from unittest import mock

import pytest

from loratune.placement import memory
from loratune.system.sizes import GB


@pytest.mark.parametrize(
    ("in_use", "holes", "trims"),
    [
        (1, 0, 0),  # within the plan
        (1, 4, 5),  # holes keep coming back
        (5, 0, 1),  # far above the plan, and all of it in use
        (11, 0, 5),  # near the budget, every byte counts
    ],
)
def test_the_heap_is_trimmed_only_where_that_can_help(in_use, holes, trims):
    process = SimpleNamespace(rss=0)
    looks = iter([False] * 5 + [True])

    def wait(_):
        process.rss = (in_use + holes) * GB
        return next(looks)

    def trim(_):
        process.rss = in_use * GB

    libc = mock.Mock(malloc_trim=mock.Mock(side_effect=trim))
    with mock.patch("psutil.Process.memory_info", return_value=process):
        memory._trim_above(3 * GB, 10 * GB, libc, SimpleNamespace(wait=wait))
    assert libc.malloc_trim.call_count == trims
