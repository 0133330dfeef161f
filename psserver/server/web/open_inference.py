"""The Open Inference Protocol, under /v2, with Triton's extensions for binary tensors and classification."""

from typing import Any, NamedTuple

import numpy as np

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.server.services.batcher import Answer
from psserver.server.web import values
from psserver.server.web.endpoint import Endpoint, class_scores, sizes
from psserver.server.web.http import Request, Response
from psserver.tensors.layout import Array
from psserver.wire import tensors

_HEADER_LENGTH = "Inference-Header-Content-Length"


class _Encoding(NamedTuple):
    """How a caller wants an output."""

    is_binary: bool
    top_classes: int = 0  # in place of its values


class _Call(NamedTuple):
    id: str
    inputs: dict[str, Array]
    outputs: dict[str, _Encoding]  # empty for all of them
    is_binary: bool


def ready(model: Endpoint, _: Request) -> Response:
    return Response.of({"name": model.name, "ready": (is_ready := model.is_ready)}, 200 if is_ready else 503)


def metadata(model: Endpoint, _: Request) -> Response:
    sides = {
        side: [{"name": s.name, "datatype": tensors.DATATYPES[s.dtype], "shape": sizes(s)} for s in specs]
        for side, specs in model.signature().items()
    }
    classes = model.batcher.predictor.classes
    return Response.of(
        {"name": model.name, "versions": [model.version], "platform": "keras", "classes": classes} | sides
    )


def infer(model: Endpoint, request: Request) -> Response:
    call = model.read(request.body(), lambda body: _call(body, request.header(_HEADER_LENGTH) or str(len(body))))
    answer = model.batcher.ask(call.inputs)
    return model.write(answer, lambda: _reply(model.name, call, answer))


def _call(body: bytes, length: str) -> _Call:
    if not length.isdecimal() or len(length) > 12:
        raise InputError(f"{_HEADER_LENGTH} is not a number of bytes")
    document = values.parse(body[: int(length)])
    try:
        inputs = _tensors(document["inputs"], memoryview(body)[int(length) :])
        is_binary = bool((document.get("parameters") or {}).get("binary_data_output"))
        outputs = {
            str(each["name"]): _encoding(each.get("parameters") or {}, is_binary=is_binary)
            for each in document.get("outputs") or ()
        }
    except KeyError as error:
        raise InputError(f"the request lacks {error}") from None
    except (TypeError, AttributeError):
        raise InputError("inputs and outputs must be lists of objects, and parameters an object") from None
    return _Call(str(document.get("id") or ""), inputs, outputs, is_binary)


def _encoding(parameters: dict[str, Any], *, is_binary: bool) -> _Encoding:
    if type(count := parameters.get("classification", 0)) is not int or count < 0:
        raise InputError(f"classification is {str(count)[:50]}, expected a number of classes")
    return _Encoding(bool(parameters.get("binary_data", is_binary)), count)


def _tensors(inputs: list[dict[str, Any]], binary: memoryview) -> dict[str, Array]:
    values.check_inputs(len(inputs))
    given, texts = {}, 0
    for each in inputs:
        name, shape, datatype = each["name"], each["shape"], each["datatype"]
        count = tensors.check(name, shape, datatype)
        if (size := (each.get("parameters") or {}).get("binary_data_size")) is not None:
            if (texts := texts + count * (datatype == "BYTES")) > limits.PREDICT_TEXTS:
                message = f"the inputs hold {texts:,} strings, and the limit is {limits.PREDICT_TEXTS:,}; send fewer"
                raise InputError(message, idl.ErrorCode.LIMIT)
            given[name], binary = tensors.decode(name, shape, datatype, binary[:size]), binary[size:]
            continue
        array = values.to_array(name, each["data"])
        if array.size != count or (array.dtype == np.dtype(object) and datatype != "BYTES"):
            raise InputError(f"the input {name!r} must have {count:,} values of {datatype}, for its shape {shape}")
        given[name] = array.reshape(shape)
    if len(binary) or len(given) < len(inputs):
        raise InputError("the request has bytes that no input claims, or names an input twice")
    return given


def _reply(model_name: str, call: _Call, answer: Answer) -> Response:
    described, chunks = list[dict[str, Any]](), []
    for name, encoding in (call.outputs or dict.fromkeys(answer.outputs, _Encoding(call.is_binary))).items():
        if name not in answer.outputs:
            raise InputError(f"the model's outputs are {', '.join(answer.outputs)}, not {name[:100]!r}")
        output = _top_classes(answer, name, encoding.top_classes) if encoding.top_classes else answer.outputs[name]
        described.append({"name": name, "shape": output.shape, "datatype": tensors.DATATYPES[output.dtype.name]})
        if encoding.is_binary:
            chunks.append(tensors.encode(output))
            described[-1]["parameters"] = {"binary_data_size": len(chunks[-1])}
        elif output.dtype.kind == "f" and not np.isfinite(output).all():
            raise InputError(f"the output {name!r} holds NaN or Infinity, which JSON lacks; ask for it as binary_data")
        else:
            described[-1]["data"] = values.to_json(output.reshape(-1))
    head = Response.of(
        {"model_name": model_name, "model_version": str(answer.version.step), "id": call.id, "outputs": described}
    )
    if not chunks:
        return head
    length = _HEADER_LENGTH, str(len(head.body))
    return Response(200, "application/octet-stream", b"".join([head.body, *chunks]), [length])


def _top_classes(answer: Answer, name: str, count: int) -> Array:
    """Writes each sample's highest scores as Triton does: `score:index`, and `:name` where the class has one."""
    scores, labels = class_scores(answer, name), dict(enumerate(f":{each}" for each in answer.classes))
    best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count].tolist()
    rows = [
        [f"{row[at]!s}:{at}{labels.get(at, '')}".encode() for at in own] for row, own in zip(scores, best, strict=True)
    ]
    return np.array(rows if answer.outputs[name].shape[:1] == (answer.samples,) else rows[0], object)
