"""Whichever library runs out of memory, a command ends with the remedy."""

import pytest

from caption_cli import commands
from caption_cli.main import main


def allocate_in_torch(_):
    import torch

    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("run", [allocate_in_torch, lambda _: bytearray(2**60)], ids=["torch", "python"])
def test_it_ends_with_a_message(run, monkeypatch, capsys):
    monkeypatch.setattr(commands, "caption_command", lambda parser: run)
    assert main(["caption"]) == 2
    assert "ran out of memory" in (message := capsys.readouterr().err) and "--batch-size" in message
