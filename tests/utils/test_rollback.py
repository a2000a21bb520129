import random

import torch

from fastbatch.utils.rollback import rolled_back


def test_rolled_back_undoes_what_a_call_did():
    calls = 0

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(2))
            self.history, self.rng = [], random.Random(0)

        def forward(self):
            self.centre += 1
            self.history.append(self.rng.random())
            self.last = 1

    def count():
        nonlocal calls
        calls += 1

    loss = Loss()
    with rolled_back(loss, count):
        loss(), count()
    assert (loss.centre.tolist(), loss.history, calls, hasattr(loss, "last")) == ([0, 0], [], 0, False)
    assert loss.rng.random() == random.Random(0).random()
