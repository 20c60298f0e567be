import threading

import numpy as np
import pytest
import torch

from deltastore.trackers.mask import Mask

CPU = torch.device("cpu")


@pytest.mark.parametrize("rows", [0, 1, (1 << 19) - 1, 1 << 19, (3 << 19) + 1])
def test_a_search_finds_the_marks_at_any_size(rows):
    mask, ids = Mask.empty(rows, CPU), np.arange(rows - 1, -1, -4096)[::-1].copy()
    mask.mark(torch.from_numpy(ids))
    assert mask.marked().dtype == np.int64 and np.array_equal(mask.marked(), ids)


def test_marks_that_come_during_a_search_hide_no_earlier_one():
    mask, done = Mask.empty(400_000, CPU), threading.Event()
    mask.mark(torch.tensor([399_999]))

    def train():
        while not done.is_set():
            mask.flags[:1000] = True
            mask.flags[:1000] = False

    thread = threading.Thread(target=train)
    thread.start()
    try:
        last = {mask.marked()[-1] for _ in range(3000)}
    finally:
        done.set()
        thread.join()
    assert last == {399_999}
