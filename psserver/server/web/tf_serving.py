"""TensorFlow Serving's REST API, under /v1."""

from typing import Any

from psserver.data.raw import Spec
from psserver.errors import InputError
from psserver.server.services.batcher import Answer
from psserver.server.web import values
from psserver.server.web.endpoint import Endpoint, class_scores, sizes
from psserver.server.web.http import Request, Response
from psserver.tensors.layout import Array

_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}
_DEFAULT_SIGNATURES = (None, "", "serving_default")


def status(model: Endpoint, _: Request) -> Response:
    state = {"version": model.version, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return Response.of({"model_version_status": [state], "name": model.name, "ready": True})


def metadata(model: Endpoint, _: Request) -> Response:
    def described(spec: Spec) -> dict[str, Any]:
        shape = {"dim": [{"size": str(size), "name": ""} for size in sizes(spec)], "unknown_rank": spec.shape is None}
        return {"dtype": f"DT_{_TYPES.get(spec.dtype, spec.dtype.upper())}", "tensor_shape": shape, "name": spec.name}

    signature = {side: {spec.name: described(spec) for spec in specs} for side, specs in model.signature().items()}
    default = {"serving_default": signature | {"method_name": "tensorflow/serving/predict"}}
    about = {"name": model.name, "signature_name": "", "version": model.version}
    return Response.of({"model_spec": about, "metadata": {"signature_def": {"signature_def": default}}})


def predict(model: Endpoint, request: Request) -> Response:
    given, instances = model.read(request.body(), _predict_inputs)
    answer = model.batcher.ask(given)

    def reply() -> Response:
        outputs: Any = {
            name: values.to_json(each, is_binary=name.endswith("_bytes")) for name, each in answer.outputs.items()
        }
        if len(outputs) == 1:
            (outputs,) = outputs.values()
        elif instances and all(each.shape[:1] == (answer.samples,) for each in answer.outputs.values()):
            outputs = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        return Response.of(
            {"predictions" if instances else "outputs": outputs, "model_version": str(answer.version.step)}
        )

    return model.write(answer, reply)


def _predict_inputs(body: bytes) -> tuple[dict[str, Array], bool]:
    """Reads a request's inputs. Returns also whether they came as instances."""
    document = values.parse(body)
    if (instances := "instances" in document) == ("inputs" in document):
        raise InputError('the body needs "instances" or "inputs", and only one of them')
    if document.get("signature_name") not in _DEFAULT_SIGNATURES:
        raise InputError('the only signature is "serving_default"')
    return _arrays(_columns(document, "instances") if instances else document["inputs"]), instances


def score_examples(model: Endpoint, request: Request, *, classifies: bool) -> Response:
    """Answers `:classify` or `:regress`. Where the model has several outputs, `signature_name` names one."""
    given, count, signature = model.read(request.body(), _examples)
    answer = model.batcher.ask(given)
    name = _output_for(signature, answer, f"tensorflow/serving/{'classify' if classifies else 'regress'}")
    output = answer.outputs[name]
    if output.dtype == object or output.shape[:1] != (count,) or not (classifies or output.size == count):
        raise InputError(
            f"the output {name!r} has shape {output.shape}, expected {'scores' if classifies else 'one number'} "
            f"for each of {count} example(s); call :predict"
        )

    def reply() -> Response:
        results = output.reshape(-1).tolist() if not classifies else _labelled(answer, name)
        # TensorFlow Serving's page says "result" in one place, but its server writes this.
        return Response.of({"results": results, "model_version": str(answer.version.step)})

    return model.write(answer, reply)


def _labelled(answer: Answer, name: str) -> list[Any]:
    scores = class_scores(answer, name)
    labels = [*answer.classes, *[""] * scores.shape[1]]
    return [list(zip(labels, row, strict=False)) for row in scores.tolist()]


def _examples(body: bytes) -> tuple[dict[str, Array], int, object]:
    """Reads a request's examples, each with the context. Returns also their number, and the signature's name."""
    document = values.parse(body)
    columns, context = _columns(document, "examples"), document.get("context") or {}
    if not isinstance(columns, dict) or not isinstance(context, dict):
        raise InputError('each of the "examples", and the "context", must be an object of named features')
    if both := columns.keys() & context.keys():
        raise InputError(f"{', '.join(sorted(both))[:200]} must be in the context or in the examples, not in both")
    values.check_inputs(len(columns) + len(context))
    count = len(document["examples"])
    shared = {name: values.repeated(name, value, count) for name, value in context.items()}
    return _arrays(columns) | shared, count, document.get("signature_name")


def _output_for(signature: object, answer: Answer, method: str) -> str:
    if len(answer.outputs) == 1 and signature in (*_DEFAULT_SIGNATURES, method):
        return next(iter(answer.outputs))
    if not isinstance(signature, str) or signature not in answer.outputs:
        raise InputError(f'"signature_name" must be one of the model\'s outputs: {", ".join(answer.outputs)}')
    return signature


def _columns(document: dict[str, Any], key: str) -> Any:
    """Turns rows that name their inputs into a list of values for each name. Other rows stay as they are."""
    if not isinstance(rows := document.get(key), list) or not rows:
        raise InputError(f'"{key}" must be a list of one or more')
    if not isinstance(first := rows[0], dict) or values.is_bytes(first):
        return rows
    values.check_inputs(len(first))
    if not all(isinstance(each, dict) and each.keys() == first.keys() for each in rows):
        raise InputError(f"all {key} must name the same inputs")
    return {name: [each[name] for each in rows] for name in first}


def _arrays(given: Any) -> dict[str, Array]:
    named = given if isinstance(given, dict) and not values.is_bytes(given) else {"input": given}
    values.check_inputs(len(named))
    return {name: values.to_array(name, value) for name, value in named.items()}
