"""A worker's side of rounds against a real ps, with a replica whose answer is known."""

import contextlib

import numpy as np
import pytest
import trustme

import idl
from psserver import Client, PSError
from psserver.client.channel import Target
from psserver.client.rounds import RoundDriver
from psserver.client.session import Session
from psserver.errors import Diverged
from tests import models
from tests.daemons import Daemons
from tests.files import idx_folder
from tests.psserver.client.replica import BIAS, FROZEN, MEAN, Replica


@pytest.fixture(scope="module")
def ps(tmp_path_factory):
    """On two shards, under TLS."""
    with Daemons(folder := tmp_path_factory.mktemp("rounds")) as daemons:
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "ps.pem")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        job = ("--model", f"{models.__file__}:assorted", "--data", idx_folder(folder / "data"), "--epochs", 10**6)
        first, _ = daemons.shards(2, *job, "--evaluate-every=0", "--tls-cert=ps.pem", "--tls-ca=ca.pem")
        (folder / "ps.yaml").write_text(f"ps: ['{first.address}']\ntls_ca: ca.pem")
        yield folder / "ps.yaml"


@pytest.fixture
def client(ps):
    with Client(ps) as client:
        client.upload({"10:bias": np.zeros(4), "7:moving_mean": np.zeros(48)}, kind="parameters")
        yield client


@pytest.fixture
def session(ps):
    yield (session := Session(Target.of(ps, 100), idl.Codec.LOSSLESS, device="cpu"))
    session.close()


def steps_until(merges, session, replica, client, codec, on_merge=lambda: None):
    """Its clock moves a tenth of a second at each step, so that rounds end without any waiting."""
    first, steps, seen = client.get_global_status().version.step, 0, 0
    rounds = RoundDriver(session, replica, 10, 0.1, codec=codec, clock=lambda: 0.1 * steps)
    for _ in rounds.batches():
        if (now := rounds._base.version.step - first) > seen:
            seen = now
            on_merge()
        if seen >= merges:
            return steps
        replica.step()
        steps += 1
    raise AssertionError("the job ended")


@pytest.mark.parametrize("codec", [idl.Codec.RAW, idl.Codec.INT4, idl.Codec.INT2])
def test_nothing_is_lost_to_the_overlap_or_the_codec(session, client, codec):
    before, replica = client.get_global_status().samples_applied, Replica()
    steps = steps_until(12, session, replica, client, codec)
    session.drain()
    merged, weights = (client.get_global_status().samples_applied - before) / 10, list(client.download().values())
    assert 12 <= merged <= steps
    np.testing.assert_allclose(weights[BIAS], merged * np.float32([1, -2, 0.3, 0]), atol=0.02 * merged)
    # The view is off by what the ps has yet to send, however many rounds there were.
    room = 1e-4 * steps if codec == idl.Codec.RAW else 1.5 * steps / 12
    np.testing.assert_allclose(replica.arrays[BIAS], steps * np.float32([1, -2, 0.3, 0]), atol=room)
    np.testing.assert_allclose(weights[MEAN], 5 * (1 - 0.9**merged), rtol=1e-4)
    np.testing.assert_allclose(replica.arrays[MEAN], 5 * (1 - 0.9**steps), rtol=1e-4)


@pytest.mark.parametrize("codec", [idl.Codec.INT4, idl.Codec.INT2])
def test_workers_that_end_in_mid_round_take_nothing_of_their_merged_steps_with_them(ps, client, codec):
    before = client.get_global_status().samples_applied
    for _ in range(4):
        with contextlib.closing(Session(Target.of(ps, 100), idl.Codec.LOSSLESS, device="cpu")) as session:
            steps_until(1, session, Replica(), client, codec)
    merged = (client.get_global_status().samples_applied - before) / 10
    np.testing.assert_allclose(bias := client.download()["10:bias"] / merged, [1, -2, 0.3, 0], atol=0.02)
    assert bias[3] == 0


def test_clients_new_frozen_tensor_reaches_the_worker(session, client):
    replica, uploads = Replica(), iter([{"4:bias": np.full(48, 7)}])
    steps_until(6, session, replica, client, None, lambda: [client.upload(u, kind="parameters") for u in uploads])
    assert replica.arrays[FROZEN].tolist() == [7] * 48


def test_loss_that_is_not_finite_sends_nothing(session, client):
    replica, before = Replica(), client.get_global_status().version
    replica.loss = np.nan
    with pytest.raises(PSError, match="diverged"):
        steps_until(1, session, replica, client, None)
    assert client.get_global_status().version == before


@pytest.mark.parametrize("codec", [idl.Codec.LOSSLESS, idl.Codec.INT8])
def test_weights_that_overflow_before_the_loss_does_are_divergence_too(session, client, codec):
    replica = Replica()
    replica.step = lambda: replica.arrays[BIAS].fill(1e20)
    with pytest.raises(PSError, match=r"diverged: .* '10:bias' holds 1e\+20.*; lower the learning rate") as caught:
        steps_until(1, session, replica, client, codec)
    assert caught.type is Diverged


@pytest.mark.parametrize("codec", [idl.Codec.BF16, idl.Codec.INT2])
def test_exact_download_gives_the_weights_and_not_what_the_codec_leaves_of_them(session, client, codec):
    steps_until(3, session, Replica(), client, codec)
    session.drain()
    expected = client.download()
    assert not np.array_equal(session.download()["10:bias"], expected["10:bias"])
    for name, array in session.download_exactly().items():
        np.testing.assert_array_equal(array, expected[name])
