"""A replica whose answer is known, for the presets of the driver."""

import numpy as np

BIAS, MEAN, FROZEN = 10, 7, 4  # of models.assorted


class Replica:
    """Each step adds the same to the last bias, and sees statistics of 5."""

    loss, must_finish, most_momentum = 0.5, False, 1.0

    def __init__(self):
        self.arrays = {}

    def write(self, arrays):
        self.arrays |= {position: array.copy() for position, array in arrays.items()}

    def view(self, position):
        return self.arrays.get(position, np.zeros(1))

    def holds(self, position, array):
        return np.array_equal(self.arrays.get(position), array)

    def slots(self):
        return None

    def drop_momentum(self):
        pass

    def add(self, changes):
        for position, change in changes.items():
            self.arrays[position] += change

    def take_loss(self):
        return self.loss

    def step(self):
        self.arrays[BIAS] += np.float32([1, -2, 0.3, 0])
        self.arrays[MEAN] += 0.1 * (5 - self.arrays[MEAN])
