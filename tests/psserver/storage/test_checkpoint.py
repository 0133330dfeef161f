import io

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from psserver.errors import InputError
from psserver.storage import checkpoint

STATE = checkpoint.Checkpoint({"step": 3}, [np.arange(6, dtype="f4").reshape(2, 3), np.array(7), np.zeros(0, "u1")])


def written():
    file = io.BytesIO()
    checkpoint.write(STATE, file)
    return bytearray(file.getvalue())


def resealed(content):
    return io.BytesIO(content + xxhash.xxh3_128_digest(bytes(content)))


def test_checkpoint_round_trips():
    loaded = checkpoint.read(io.BytesIO(written()))
    assert loaded.state == STATE.state
    for got, expected in zip(loaded.arrays, STATE.arrays, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_every_flipped_byte_and_every_cut_is_noticed():
    for at in range(len(written())):
        flipped = written()
        flipped[at] ^= 1
        for content in (flipped, written()[:at]):
            with pytest.raises(checkpoint.Damaged):
                checkpoint.read(io.BytesIO(content))


@given(st.integers(12, 200), st.text('0123456789-.e[]{}",:tf', max_size=4))
def test_nonsense_under_a_good_checksum_is_read_or_called_damaged(at, text):
    content = written()[:-16]
    content[at : at + len(text)] = text.encode()
    try:
        assert sum(array.nbytes for array in checkpoint.read(resealed(content)).arrays) == 32
    except checkpoint.Damaged as error:
        assert str(error).startswith("it")


def test_newer_format_is_not_mistaken_for_damage():
    content = written()[:-16]
    content[8] = checkpoint.FORMAT + 1
    with pytest.raises(InputError, match="upgrade psserver"):
        checkpoint.read(resealed(content))
