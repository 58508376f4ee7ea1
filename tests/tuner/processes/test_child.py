import sys

import torch

import veritune as vt


def test_a_child_has_the_programs_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--fast"])

    @vt.tunable(space={"way": [0]}, reference=lambda x: 2 * x)
    def doubled(x, *, config):
        return x * len(sys.argv)

    assert vt.tune(doubled, [(torch.randn(8),)])[0].winner == {"way": 0}
