import os

import pytest
import torch
from torch.utils.data import DataLoader

from psserver.torch import loaders


class WithProcess:
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return row, os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
def test_processes_outlast_an_epoch_only_if_the_loader_keeps_its_own(persistent):
    loader, processes = DataLoader(WithProcess(), 4, num_workers=1, persistent_workers=persistent), set()
    for order in (torch.arange(40).split(4), torch.arange(39, -1, -1).split(4), torch.arange(40).split(4)):
        reader = loaders.Leased(loader, lambda position, order=order: order[position].tolist(), 0)
        for position in (1, 0):  # the epoch ends with batches read ahead, at positions that the next one wants
            rows, readers = reader.at(position, [0, 1] if position else [1, 2])
            assert rows.tolist() == order[position].tolist()
            processes |= set(readers.tolist())
        reader.close()
    assert len(processes) == (1 if persistent else 3)
