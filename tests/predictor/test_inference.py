import numpy as np

from predictor.inference import BATCH_ROWS, Inference


class Scaling:
    def __init__(self):
        self.loads, self.batches = 0, []

    def load(self, arrays):
        self.loads += 1
        (self.factor,) = arrays

    def predict(self, inputs):
        self.batches.append(len(inputs[0]))
        return {"y": inputs[0] * self.factor}


def test_requests_share_batches_and_get_their_own_rows():
    model = Scaling()
    inference, requests = Inference(model), [np.arange(3), np.arange(BATCH_ROWS), np.array([7])]
    inference.load(1, [2])
    for request, answer in zip(requests, inference.answer([[each] for each in requests]), strict=True):
        np.testing.assert_array_equal(answer["y"], 2 * request)
    assert model.batches == [BATCH_ROWS, 4]


def test_weights_are_loaded_once_for_each_version():
    model = Scaling()
    inference = Inference(model)
    for version in (1, 1, 2, 2):
        inference.load(version, [version])
    assert (model.loads, model.factor) == (2, 2)
