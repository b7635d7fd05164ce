"""A card that cannot be used stops the start. The card and its driver are files in a folder."""

import warnings

import pytest
import torch

from knowsteer_common.errors import KnowsteerError
from knowsteer_server import cli
from knowsteer_server.cli import card

CLOSED = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}.54.15  Tue Mar  5 22:23:56 UTC 2024"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}.159.04  Release Build"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def having(driver, cuda, *, starts=False):
        def is_available():
            if not starts:
                warnings.warn("CUDA initialization: Error 802: not yet initialized", stacklevel=1)
            return starts

        (tmp_path / "nvidia0").touch()
        (tmp_path / "version").write_text(driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(card, "DEVICES", tmp_path)
    monkeypatch.setattr(card, "DRIVER", tmp_path / "version")
    monkeypatch.setattr(card, "version", lambda _name: "0.32.0")
    return having


@pytest.mark.parametrize(
    ("driver", "cuda", "words"),
    [
        (CLOSED.format(550), "13.0", "driver is R550, and torch uses CUDA 13, which needs R580"),
        (OPEN.format(580), "13.0", "Error 802"),
        (OPEN.format(580), None, "built without CUDA"),
    ],
)
def test_the_server_stops_and_says_why(machine, driver, cuda, words):
    machine(driver, cuda)
    with pytest.raises(SystemExit, match=f"NVIDIA card.*{words}.*CUDA_VISIBLE_DEVICES"):
        cli.main(["serve", "--port=0"])


def test_a_driver_can_suit_torch_and_not_vllm(machine):
    machine(OPEN.format(570), "12.8", starts=True)
    card.check_card(for_vllm=False)
    with pytest.raises(KnowsteerError, match="vLLM uses CUDA 13, which needs R580"):
        card.check_card(for_vllm=True)


def test_a_hidden_card_stops_nothing(machine, monkeypatch):
    machine(CLOSED.format(470), "13.0")
    with pytest.raises(KnowsteerError, match="R470"):
        card.check_card(for_vllm=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    card.check_card(for_vllm=True)
