"""TensorFlow Serving's REST API, under /v1, and the Open Inference Protocol, under /v2."""

import importlib.metadata
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from psserver.data.raw import Spec
from psserver.errors import InputError, PSError
from psserver.server.services.batcher import Batcher
from psserver.server.web import values
from psserver.server.web.http import Refusal, Request, Response
from psserver.tensors.layout import Array, Version
from psserver.wire import tensors

_MODEL = re.compile(r"/v([12])/models/([^/:]+)(?:/versions/([^/:]+))?(:predict|/metadata|/infer|/ready|)/?")
_HEADER_LENGTH = "Inference-Header-Content-Length"
_TF_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}


class Models:
    def __init__(self, name: str, batcher: Batcher) -> None:
        self._name, self._batcher = name, batcher
        self._actions = {
            ("1", ""): self._status,
            ("1", "/metadata"): self._signature,
            ("1", ":predict"): self._predict,
            ("2", ""): self._metadata,
            ("2", "/ready"): self._ready,
            ("2", "/infer"): self._infer,
        }

    def __call__(self, request: Request) -> Response | None:
        if (match := _MODEL.fullmatch(request.path)) is None or (
            action := self._actions.get((match[1], match[4]))
        ) is None:
            return self._about_the_server(request)
        request.require("POST" if match[4] in (":predict", "/infer") else "GET")
        if match[2] != self._name:
            raise Refusal(404, f"there is no model {match[2]!r}; this one is named {self._name!r}")
        if match[3] is not None and match[3] != self._version():
            raise Refusal(404, f"only the newest version is served, which is now {self._version()}")
        return action(request)

    def _about_the_server(self, request: Request) -> Response | None:
        path = request.path.rstrip("/")
        if path in ("/v2/health/live", "/v2/health/ready"):
            request.require("GET", token=False)
            is_well = path.endswith("live") or self._is_ready()
            return Response.of({path.rpartition("/")[2]: is_well}, 200 if is_well else 503)
        if path not in ("/v2", "/v1/models", "/v2/models"):
            return None
        request.require("GET")
        about = {
            "name": "psserver",
            "version": importlib.metadata.version("psserver"),
            "extensions": ["binary_tensor_data"],
        }
        return Response.of(about if path == "/v2" else {"models": [self._name]})

    def _is_ready(self) -> bool:
        try:
            return self._batcher.live is not None
        except PSError:
            return False

    def _version(self) -> str:
        return str(self._batcher.live.newest().version.step)

    def _outputs(self) -> list[Spec]:
        live, predictor = self._batcher.live, self._batcher.predictor
        return live.run(live.newest(), lambda: predictor.outputs)

    # TensorFlow Serving

    def _status(self, _: Request) -> Response:
        status = {"version": self._version(), "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        return Response.of({"model_version_status": [status], "name": self._name, "ready": True})

    def _signature(self, _: Request) -> Response:
        def described(spec: Spec) -> dict[str, Any]:
            sizes = [{"size": str(size), "name": ""} for size in _sizes(spec)]
            shape = {"dim": sizes, "unknown_rank": spec.shape is None}
            return {
                "dtype": f"DT_{_TF_TYPES.get(spec.dtype, spec.dtype.upper())}",
                "tensor_shape": shape,
                "name": spec.name,
            }

        sides = {"inputs": self._batcher.predictor.inputs, "outputs": self._outputs()}
        signature = {side: {spec.name: described(spec) for spec in specs} for side, specs in sides.items()}
        default = {"serving_default": signature | {"method_name": "tensorflow/serving/predict"}}
        model = {"name": self._name, "signature_name": "", "version": self._version()}
        return Response.of({"model_spec": model, "metadata": {"signature_def": {"signature_def": default}}})

    def _predict(self, request: Request) -> Response:
        given, by_rows = _predict_inputs(values.parse(request.body()))
        version, outputs = self._batcher.ask(given)
        answer: Any = {name: values.to_json(each) for name, each in outputs.items()}
        if len(answer) == 1:
            (answer,) = answer.values()
        elif by_rows:
            answer = [dict(zip(answer, row, strict=True)) for row in zip(*answer.values(), strict=True)]
        return Response.of({"predictions" if by_rows else "outputs": answer, "model_version": str(version.step)})

    # The Open Inference Protocol

    def _ready(self, _: Request) -> Response:
        return Response.of({"name": self._name, "ready": (is_ready := self._is_ready())}, 200 if is_ready else 503)

    def _metadata(self, _: Request) -> Response:
        predictor = self._batcher.predictor
        sides = {
            side: [{"name": s.name, "datatype": tensors.DATATYPES[s.dtype], "shape": _sizes(s)} for s in specs]
            for side, specs in (("inputs", predictor.inputs), ("outputs", self._outputs()))
        }
        about = {"name": self._name, "versions": [self._version()], "platform": "keras", "classes": predictor.classes}
        return Response.of(about | sides)

    def _infer(self, request: Request) -> Response:
        body = request.body()
        if not (length := request.header(_HEADER_LENGTH) or str(len(body))).isdecimal() or len(length) > 12:
            raise InputError(f"{_HEADER_LENGTH} is not a number of bytes")
        document = values.parse(body[: int(length)])
        try:
            given = _tensors(document["inputs"], memoryview(body)[int(length) :])
            is_binary = bool((document.get("parameters") or {}).get("binary_data_output"))
            wanted = {
                str(each["name"]): bool((each.get("parameters") or {}).get("binary_data", is_binary))
                for each in document.get("outputs") or ()
            }
        except KeyError as error:
            raise InputError(f"the request lacks {error}") from None
        except (TypeError, AttributeError):
            raise InputError("inputs and outputs must be lists of objects, and parameters an object") from None
        version, outputs = self._batcher.ask(given)
        return self._inferred(document.get("id"), version, outputs, wanted or dict.fromkeys(outputs, is_binary))

    def _inferred(self, name: Any, version: Version, outputs: Mapping[str, Array], wanted: dict[str, bool]) -> Response:
        described, chunks = list[dict[str, Any]](), []
        for key, is_binary in wanted.items():
            if (each := outputs.get(key)) is None:
                raise InputError(f"the model's outputs are {', '.join(outputs)}, not {key[:100]!r}")
            described.append({"name": key, "shape": each.shape, "datatype": tensors.DATATYPES[each.dtype.name]})
            if is_binary:
                chunks.append(tensors.encode(each))
                described[-1]["parameters"] = {"binary_data_size": len(chunks[-1])}
            else:
                described[-1]["data"] = values.to_json(each.reshape(-1))
        own = {"model_name": self._name, "model_version": str(version.step), "id": name or "", "outputs": described}
        if not chunks:
            return Response.of(own)
        head = Response.of(own).body
        return Response(200, "application/octet-stream", b"".join([head, *chunks]), [(_HEADER_LENGTH, str(len(head)))])


def _sizes(spec: Spec) -> list[int]:
    return [-1, *(size or -1 for size in spec.shape or ())]


def _predict_inputs(document: dict[str, Any]) -> tuple[dict[str, Array], bool]:
    """And whether they came as instances."""
    if (by_rows := "instances" in document) == ("inputs" in document):
        raise InputError('the body needs "instances" or "inputs", and only one of them')
    if document.get("signature_name") not in (None, "", "serving_default"):
        raise InputError('the only signature is "serving_default"')
    given = _columns(document["instances"]) if by_rows else document["inputs"]
    named = given if isinstance(given, dict) and not values.is_bytes(given) else {"input": given}
    return {name: values.to_array(name, value) for name, value in named.items()}, by_rows


def _columns(instances: Any) -> Any:
    """Instances that name their inputs, as a value of each for all of them."""
    if not isinstance(instances, list) or not instances:
        raise InputError('"instances" must be a list of one or more')
    if not isinstance(first := instances[0], dict) or values.is_bytes(first):
        return instances
    if not all(isinstance(each, dict) and each.keys() == first.keys() for each in instances):
        raise InputError("every instance must name the same inputs")
    return {name: [each[name] for each in instances] for name in first}


def _tensors(inputs: list[dict[str, Any]], binary: memoryview) -> dict[str, Array]:
    given = {}
    for each in inputs:
        name, shape, datatype = each["name"], each["shape"], each["datatype"]
        count = tensors.check(name, shape, datatype)
        if (size := (each.get("parameters") or {}).get("binary_data_size")) is not None:
            given[name], binary = tensors.decode(name, shape, datatype, binary[:size]), binary[size:]
            continue
        array = values.to_array(name, each["data"])
        if array.size != count or (array.dtype == np.dtype(object) and datatype != "BYTES"):
            raise InputError(f"the input {name!r} must have {count:,} values of {datatype}, for its shape {shape}")
        given[name] = array.reshape(shape)
    if len(binary) or len(given) < len(inputs):
        raise InputError("the request has bytes that no input claims, or names an input twice")
    return given
