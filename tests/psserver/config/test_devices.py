import idl
from psserver.config import gpus, usercode
from psserver.errors import InputError


def test_card_that_the_backend_cannot_use_is_warned_of(monkeypatch, caplog):
    for cards, device in (("-1", "cpu"), ("0", "gpu:0"), ("0", "cpu")):
        monkeypatch.setenv(gpus.VARIABLE, cards)
        gpus.warn_if_unused(device, "tensorflow")
    assert ["tensorflow[and-cuda]" in message for message in caplog.messages] == [True]


def test_want_of_memory_is_no_bad_input_and_keeps_its_cause():
    import tensorflow as tf

    cause = "OOM when allocating tensor with shape[64,9000]"
    error = tf.errors.ResourceExhaustedError(None, None, "Graph execution error:\n" + "  File x\n" * 500 + cause)
    failure = usercode.failure("in a step", error)
    assert (isinstance(failure, InputError), failure.code) == (False, idl.ErrorCode.LIMIT)
    assert str(failure) == f"in a step: the device is out of memory; lower --batch-size ({cause})"
    assert usercode.explain(ValueError("frame " * 500 + "the cause")).endswith("the cause")
