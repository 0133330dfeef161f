"""Rows by id, on one ps and on three."""

import numpy as np
import pytest

import idl
from psserver import Client, PSError
from psserver.wire import blobs
from tests.daemons import Daemons
from tests.sockets import connect

ROWS = 100_000
TABLE = np.arange(2 * ROWS, dtype="f4").reshape(ROWS, 2)


@pytest.fixture(scope="module", params=[1, 3], ids=["one ps", "three shards"])
def address(request, tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("tables")) as daemons:
        yield daemons.shards(request.param, "--model", "none", "--learning-rate", 1)[0].address


@pytest.fixture(params=["raw", "topk"])
def client(request, address):
    with Client(address, request.param) as client:
        weights = {"t": TABLE, "other": np.ones(5), "b": np.zeros(2, "f4")}
        client.initialize(weights, tables=["t", "other"])
        client.upload(weights, kind="parameters")
        yield client


def test_rows_come_in_the_shape_and_order_of_their_ids(client):
    ids = np.array([[7, 0], [ROWS - 1, 7]])
    snapshot = client.download(rows={"t": ids})
    assert list(snapshot) == ["t", "b"]
    np.testing.assert_array_equal(snapshot["t"], TABLE[ids])
    assert client.non_blocking_download([], rows={"t": []}).result()["t"].shape == (0, 2)


def test_repeated_ids_add_up_and_other_rows_stay(client):
    before = client.download()
    after = client.exchange({"t": [[1, 2], [10, 20], [100, 200]], "b": [1, 1]}, rows={"t": [5, 3, 5]})
    expected = TABLE.copy()
    expected[[3, 5]] -= [[10, 20], [101, 202]]
    np.testing.assert_array_equal(after["t"], expected[[5, 3, 5]])
    np.testing.assert_array_equal(client.download()["t"], expected)
    np.testing.assert_array_equal(before["t"], TABLE)
    assert after["b"].tolist() == [-1, -1]


def test_rows_take_deltas_and_parameters_and_a_table_takes_a_whole_gradient(client):
    client.non_blocking_upload({"other": [5.0]}, kind="delta", rows={"other": [1]})
    client.upload({"other": [8.0, 9.0]}, kind="parameters", rows={"other": [4, 2]})
    client.upload({"other": np.ones(5)})
    assert client.download(["other"])["other"].tolist() == [0, 5, 8, 0, 7]


def test_traffic_follows_the_rows_touched(client, address):
    with Client(address, name="few rows") as client:
        client.exchange({"t": np.ones((100, 2))}, rows={"t": np.arange(100)})
        *_, own = (worker for worker in client.get_global_status().workers if worker["name"] == "few rows")
    assert 0 < own["bytes_up"] + own["bytes_down"] < TABLE.nbytes / 50


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        ({"t": [[1, 1]]}, {"rows": {"t": [ROWS]}}, f"no row {ROWS}"),
        ({"t": [[1, 1]]}, {"rows": {"t": [-1]}}, "no row -1"),
        ({"t": [[1, 1]]}, {"rows": {"t": [0.5]}}, "expected integers"),
        ({"t": [[1, 1]]}, {"rows": {"t": [1, 2]}}, r"expected \(2, 2\)"),
        ({"t": [[1, np.nan]]}, {"rows": {"t": [1]}}, "NaN"),
        ({"t": [[1, 1]] * 2}, {"rows": {"t": [1, 1]}, "kind": "parameters"}, "twice"),
        ({"b": [1]}, {"rows": {"b": [0]}}, "not a table"),
        ({"b": [1, 1]}, {"rows": {"t": [0]}}, "no values for them"),
    ],
)
def test_bad_rows_are_refused_and_change_nothing(client, values, options, cause):
    version = client.get_global_status().version
    with pytest.raises(PSError, match=cause):
        client.upload(values, **options)
    assert client.get_global_status().version == version


@pytest.mark.parametrize(("ids", "cause"), [([2, 1], "ascending"), ([1, 1], "distinct"), ([0, ROWS], "no row")])
def test_ps_checks_the_ids_of_a_client_that_does_not(client, address, ids, cause):
    with connect(address) as connection:
        connection.call("join", session="own")
        rows = [idl.Rows(tensor=0, ids=np.array(ids).tobytes())]
        with pytest.raises(PSError, match=cause):
            connection.call("download", session="own", download=idl.Download(tensors=[0], rows=rows))
        blob, _ = blobs.pack([blobs.encode(0, TABLE[:2], idl.Codec.RAW)], reply=False)
        with pytest.raises(PSError, match=f"{cause}|several ps"):
            connection.call("upload", session="own", upload=idl.Upload(sequence=1, blob=blob, rows=rows))


def test_ps_setting_clips_a_clients_gradients(daemons):
    with Client(daemons.plain_store("--clip-norm", 5).address) as client:
        client.initialize({"a": np.zeros(1), "b": np.zeros(1)})
        client.upload({"a": [0.3], "b": [0.4]})
        after = client.exchange({"a": [30.0], "b": [40.0]})
    np.testing.assert_allclose([after["a"], after["b"]], [[-3.3], [-4.4]])
