import threading

import keras
import numpy as np

from psserver.keras.fitting import sources
from psserver.keras.fitting.feeds import Feed


class Numbered(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.reads, self.has_read = [], threading.Condition()

    def __len__(self):
        return 10

    def __getitem__(self, index):
        with self.has_read:
            self.reads.append(index)
            self.has_read.notify()
        return np.full((2, 1), index, "f4"), np.zeros(2)


def test_first_batches_are_read_before_they_are_asked_for_and_not_again():
    model, data = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), Numbered()
    options = {"batch_size": None, "steps_per_epoch": None, "shuffle": False, "class_weight": None}
    source = sources.source_of(model, (data, None, None), options)
    (feed := Feed(source, lambda: source.stream(0, is_alone=False), None)).open(0)
    data.reads.clear()
    feed.prefetch(iter([4, 7, 9]))
    with data.has_read:
        assert data.has_read.wait_for(lambda: data.reads == [4, 7], 30)
    assert [feed.batch(position, ())[0][0, 0] for position in (4, 7)] == [4, 7]
    feed.close()
    assert data.reads == [4, 7]
