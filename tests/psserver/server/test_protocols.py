"""What TensorFlow Serving's, Triton's and HTTP's own docs ask of a server. It runs in this process, on real sockets."""

import json
import math
import tracemalloc
from types import SimpleNamespace

import gevent
import gevent.socket
import keras
import numpy as np
import pytest
from keras import ops

from psserver import limits
from psserver.config.job import Job
from psserver.config.spec import Address
from psserver.data import load
from psserver.errors import InputError
from psserver.keras import facade
from psserver.keras.inference import Predictor
from psserver.server.job.live_model import LiveModel
from psserver.server.rpc import listener
from psserver.server.services.batcher import Batcher
from psserver.server.web import connection, http, open_inference, values
from psserver.server.web.models import Models
from psserver.tensors.layout import Version
from psserver.timing import Stopwatch
from psserver.wire import tensors
from tests.daemons import PATIENCE
from tests.psserver.server.test_serving import call

LIVE = "GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"


class Server:
    def __init__(self):
        batcher, sock = Batcher(lambda: self.live, Stopwatch()), listener.bind(Address("127.0.0.1", 0))
        options = SimpleNamespace(credentials=SimpleNamespace(token=None), policy=listener.Policy())
        self.http, self.port = http.serve(sock, [Models("m", batcher)], options), sock.getsockname()[1]
        self.answering = gevent.spawn(batcher.answer_requests)

    def holds(self, model, *arguments):
        predictor = model if isinstance(model, Predictor) else Predictor(model, *arguments)
        self.live = LiveModel(predictor, lambda: SimpleNamespace(version=Version(0, 1), arrays=()))

    def call(self, path, body=None):
        return gevent.get_hub().threadpool.apply(call, (self.port, path, body))

    def v1(self, method, **body):
        status, answer = self.call(f"/v1/models/m:{method}", body)
        return next(iter(answer.values())) if status == 200 else (status, answer["error"])

    def v2(self, x, **parameters):
        inputs = [{"name": "x", "shape": np.shape(x), "datatype": "FP32", "data": x}]
        body = {"inputs": inputs, "outputs": [{"name": "y", "parameters": parameters}]}
        status, answer = self.call("/v2/models/m/infer", body)
        return answer["outputs"][0] if status == 200 else (status, answer["error"])

    def connect(self):
        return gevent.socket.create_connection(("127.0.0.1", self.port), PATIENCE)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(limits, "HTTP_CONNECTIONS", 3)
    yield (started := Server())
    started.http.stop(0)
    started.answering.kill()


def model_of(function, *shape):
    return keras.Model(x := keras.Input(shape, name="x"), {"y": function(x)})


def status_of(sock, request):
    sock.sendall(request.encode())
    return int(sock.recv(4096)[9:12] or 0)


def test_output_named_bytes_is_base64_and_other_text_is_plain(server):
    class Echo(keras.Model):
        def call(self, text):
            return {"image_bytes": text, "caption": text}

    server.holds(Echo(), (), None, "string")
    assert server.v1("predict", instances=["hi"]) == [{"image_bytes": {"b64": "aGk="}, "caption": "hi"}]
    assert server.v1("predict", inputs=[["hi"]]) == {"image_bytes": [[{"b64": "aGk="}]], "caption": [["hi"]]}


def test_nan_and_infinity_reach_the_model(server):
    server.holds(model_of(lambda x: ops.clip(ops.where(ops.isnan(x), 7.0, x), -9, 9), 3))
    assert server.v1("predict", instances=[[math.nan, -math.inf, 1]]) == [[7, -9, 1]]
    assert server.v2([[math.nan, math.inf, 1]])["data"] == [7, 9, 1]
    assert "1e+300, which does not fit" in server.v1("predict", instances=[[math.nan, 1e300, 1]])[1]


def test_nan_in_a_tables_row_is_a_gap(server, tmp_path):
    rows = "".join(f"{i % 5 + 10},{i % 3},{'ab'[i % 2]}\n" for i in range(40))
    (path := tmp_path / "data.csv").write_text(f"age,size,label\n{rows}")
    schema = load.for_job(Job(data=str(path))).schema
    server.holds(model_of(lambda x: x * 1, 2), (), schema)
    assert server.v1("predict", instances=[[math.nan, 1]]) == server.v1("predict", instances=[[None, 1]])


def test_output_that_json_lacks_is_a_token_on_v1_and_an_error_on_v2(server):
    server.holds(model_of(lambda x: 1 / x, 1))
    assert server.v1("predict", instances=[[0]]) == [[math.inf]]
    assert server.v2([[0]]) == (
        400,
        "the output 'y' holds NaN or Infinity, which JSON lacks; ask for it as binary_data",
    )


def test_columns_of_unequal_length_are_passed_whole(server):
    query, items = keras.Input((1,), name="query"), keras.Input((1,), name="items")
    server.holds(keras.Model([query, items], ops.matmul(query, ops.transpose(items))))
    many = np.arange(300)[:, None]
    assert server.v1("predict", inputs={"query": [[2]], "items": many.tolist()}) == (2 * many.T).tolist()
    assert server.v1("predict", inputs={"query": many.tolist(), "items": [[1], [2]]}) == (many * [1, 2]).tolist()


def test_output_with_no_batch_axis_is_served_and_described(server):
    x = keras.Input((2,), name="x")
    server.holds(keras.Model(x, {"y": ops.sum(x), "each": 2 * x}))
    assert server.v1("predict", instances=[[1, 2]] * 300) == {"y": 900, "each": [[2, 4]] * 300}
    assert server.v2([[1, 2], [3, 4]]) == {"name": "y", "shape": [], "datatype": "FP32", "data": [10]}
    assert {o["name"]: o["shape"] for o in server.call("/v2/models/m")[1]["outputs"]} == {"y": [], "each": [-1, 2]}
    described, chunks = tensors.pack(server.live.model.predict([np.float32([[1, 2]])]))  # as Thrift carries it
    np.testing.assert_equal(
        tensors.unpack(described, np.frombuffer(b"".join(chunks), "u1")), {"y": 3, "each": [[2, 4]]}
    )


def test_classes_are_named_by_classify_and_by_tritons_classification(server):
    server.holds(model_of(lambda x: x / 4, 3), ("cat", "dog", "eel"))
    assert server.v1("classify", examples=[{"x": [1, 2, 1]}]) == [[["cat", 0.25], ["dog", 0.5], ["eel", 0.25]]]
    top = server.v2([[1, 3, 0], [0, 1, 2]], classification=2)
    assert (top["shape"], top["datatype"]) == ([2, 2], "BYTES")
    assert top["data"] == ["0.75:1:dog", "0.25:0:cat", "0.5:2:eel", "0.25:1:dog"]
    assert server.v2([[1, 3, 0]], classification=9)["shape"] == [1, 3]
    assert server.v2([[1, 3, 0]], classification="2") == (400, "classification is 2, expected a number of classes")
    assert "expected one number for each of 1" in server.v1("regress", examples=[{"x": [1, 2, 1]}])[1]
    server.holds(model_of(lambda x: x / 4, 2))
    assert server.v1("classify", examples=[{"x": [1, 3]}]) == [[["", 0.25], ["", 0.75]]]
    assert server.v2([[1, 3]], classification=1)["data"] == ["0.75:1"]


@pytest.mark.parametrize(
    ("logits", "scores", "top"), [(False, [0.75, 0.25], "0.75:0:no"), (True, [-0.25, 0.25], "0.25:1:yes")]
)
def test_single_output_scores_both_classes_as_its_loss_means_it(server, tmp_path, logits, scores, top):
    (model := model_of(lambda x: x / 4, 1)).compile(loss=keras.losses.BinaryCrossentropy(from_logits=logits))
    model.save(tmp_path / "m.keras")
    (predictor := facade.load_file(tmp_path / "m.keras", "auto")).classes = ("no", "yes")
    server.holds(predictor)
    assert server.v1("classify", examples=[{"x": 1}]) == [[["no", scores[0]], ["yes", scores[1]]]]
    assert server.v2([[1]], classification=1)["data"] == [top]


def test_regress_takes_a_context_and_names_an_output_by_the_signature(server):
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    server.holds(keras.Model([a, b], {"sum": a + b, "product": a * b}))
    request = {"context": {"b": 10}, "examples": [{"a": 1}, {"a": 2}]}
    assert server.call("/v1/models/m:regress", request | {"signature_name": "sum"})[1]["results"] == [11, 12]
    assert "one of the model's outputs: product, sum" in server.v1("regress", **request)[1]
    assert "not in both" in server.v1("regress", **request | {"context": {"a": 1}})[1]
    assert server.v1("regress", context={"b": [0] * 1000}, examples=[{}] * 40_000)[0] == 413


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("GET http://x:8501/v2/health/live?a=1 HTTP/1.1\r\nHost: x", 200),
        ("GET /v2/health/live HTTP/1.0", 200),
        ("GET /v2/health/live HTTP/1.1", 400),
        ("GET /v2/health/live HTTP/1.1\r\nHost: x\r\nHost: y", 400),
    ],
)
def test_absolute_url_is_served_and_http_1_1_needs_one_host(server, head, status):
    with server.connect() as sock:
        assert status_of(sock, f"{head}\r\n\r\n") == status


def test_idle_connection_is_kept_for_75_seconds_unless_its_place_is_needed(server, monkeypatch):
    clock = SimpleNamespace(now=0, readings=0, time=lambda: 0)

    def monotonic():
        clock.readings += 1
        return clock.now

    def wait(seconds):
        gevent.idle()
        clock.now, clock.readings = clock.now + seconds, 0
        while clock.readings < 10 and len(server.http.pool):  # every connection has looked at its deadline
            gevent.sleep(0.001)

    clock.monotonic = monotonic
    monkeypatch.setattr(connection, "time", clock)
    monkeypatch.setattr(connection, "_TICK_SECONDS", 0.001)
    with server.connect() as sock:
        for _ in range(2):
            assert status_of(sock, LIVE) == 200
            wait(74)
        wait(2)
        assert sock.recv(1) == b""
    with server.connect() as sock:  # a head that has begun has only its 10 s
        assert status_of(sock, f"{LIVE}GET") == 200
        wait(11)
        assert sock.recv(1) == b""
    with server.connect() as first, server.connect() as second, server.connect() as third, server.connect() as late:
        assert [status_of(sock, LIVE) for sock in (first, second, third)] == [200] * 3
        wait(11)
        assert status_of(late, LIVE) == 200


@pytest.mark.parametrize(
    ("value", "size", "limit"),
    [
        (b"[[]],", 60_000_000, "7,500,002"),
        (b'{"":0},', 6_000_000, "4,000,000"),
        (b"0,", 9_000_000, "4,000,000"),
        (b'"ab",', 39_000_000, "4,875,002"),
    ],
)
def test_body_of_too_many_values_is_refused_before_it_is_parsed(value, size, limit):
    body = b'{"instances":[' + value * (size // len(value)) + b"0]}"
    tracemalloc.start()
    with pytest.raises(InputError, match=f"the limit is {limit}; send fewer samples"):
        values.parse(body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limits.MIB


def test_large_body_is_served_or_refused_with_413(server):
    server.holds(model_of(lambda x: x + 1, 1000))
    assert server.v1("predict", instances=[[0.5] * 1000] * 300) == [[1.5] * 1000] * 300
    assert server.call("/v1/models/m:predict", json.dumps({"instances": [[[]]] * 1_000_001}).encode())[0] == 413
    names = json.dumps({"inputs": dict.fromkeys(range(20_001), 0)}).encode()
    assert server.call("/v1/models/m:predict", names)[0] == 413


def test_strings_of_all_binary_tensors_count_toward_one_limit(monkeypatch):
    monkeypatch.setattr(limits, "PREDICT_TEXTS", 3)
    tensor = {"shape": [2], "datatype": "BYTES", "parameters": {"binary_data_size": 8}}
    head = json.dumps({"inputs": [tensor | {"name": name} for name in "ab"]}).encode()
    with pytest.raises(InputError, match="the inputs hold 4 strings, and the limit is 3"):
        open_inference._call(head + bytes(16), str(len(head)))


def test_long_integers_stay_exact():
    assert values.to_array("ids", [[2**53 + 1], [2**63 - 1]]).tolist() == [[2**53 + 1], [2**63 - 1]]
