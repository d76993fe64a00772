"""Faults of a machine that torch does not raise."""

import pytest
import torch

from loratune import FineTuner, InputError
from loratune.doctor.probes import probe_links


@pytest.fixture
def zeros_from_the_second_card(monkeypatch):
    """As where the IOMMU swallows copies between cards."""
    move = torch.Tensor.to

    def lossy_move(tensor, *args, **kwargs):
        moved = move(tensor, *args, **kwargs)
        is_lost = (str(tensor.device), str(moved.device)) == ("cuda:1", "cuda:0")
        return torch.zeros_like(moved) if is_lost else moved

    monkeypatch.setattr(torch.Tensor, "to", lossy_move)


@pytest.mark.parametrize("strategy", ["device_map", "offload"])
def test_cards_that_lose_each_others_data_are_refused(step, zeros_from_the_second_card, strategy):
    with pytest.raises(InputError, match="from cuda:1 to cuda:0 arrives changed.*IOMMU"):
        step(strategy=strategy, devices=[0, 1])


def test_doctor_names_the_broken_link(zeros_from_the_second_card):
    (finding,) = probe_links()
    assert finding.status == "problem" and "cuda:1 to cuda:0" in finding.detail


@pytest.mark.parametrize(
    ("built", "runs"),
    [
        (["sm_75", "sm_86"], True),
        (["sm_75", "compute_75"], True),
        (["sm_75", "sm_90a", "sm_100", "compute_120"], False),
    ],
)
def test_a_card_that_torch_was_not_built_for_is_refused(small, monkeypatch, built, runs):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    tuner = FineTuner(small.model, devices=[1], max_length=8)
    if runs:
        assert tuner.plan().devices == ["cuda:1"]
        return
    with pytest.raises(InputError, match=r"no kernels for cuda:1 \(.*RTX4090, sm89\).*leave the card out"):
        tuner.plan()
