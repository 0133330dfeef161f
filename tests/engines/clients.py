"""Run by another Python, which has tritonclient and kserve: prints what each gets for the same samples."""

import asyncio
import json
import ssl
import sys

import kserve
import numpy as np
import tritonclient.http as triton

address, authority, token, x = *sys.argv[1:4], np.load(sys.argv[4])
headers, trust = {"Authorization": f"Bearer {token}"}, ssl.create_default_context(cafile=authority)


def by_triton(*, binary):
    import gevent.ssl

    context = gevent.ssl.create_default_context(cafile=authority)
    client = triton.InferenceServerClient(address, ssl=True, ssl_context_factory=lambda **_: context)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model", headers=headers)
    described = client.get_model_metadata("model", headers=headers)
    given = triton.InferInput(described["inputs"][0]["name"], list(x.shape), "FP32")
    given.set_data_from_numpy(x, binary)
    name = described["outputs"][0]["name"]
    wanted = None if binary else [triton.InferRequestedOutput(name, binary_data=False)]
    try:
        client.infer("absent", [given], headers=dict(headers))
    except triton.InferenceServerException as error:
        assert (error.status(), "no model" in error.message()) == ("404", True)
    return client.infer("model", [given], outputs=wanted, headers=dict(headers)).as_numpy(name).tolist()


async def by_kserve(protocol):
    client, url = kserve.InferenceRESTClient(kserve.RESTConfig(protocol=protocol, verify=trust)), f"https://{address}"
    assert await client.is_model_ready(url, "model", headers=headers)
    if protocol == "v1":
        return (await client.infer(url, {"instances": x.tolist()}, "model", headers=headers))["predictions"]
    assert await client.is_server_ready(url) and await client.is_server_live(url)
    (given := kserve.InferInput("x", list(x.shape), "FP32")).set_data_from_numpy(x)
    answer = await client.infer(url, kserve.InferRequest("model", [given]), "model", headers=dict(headers))
    return answer.outputs[0].as_numpy().tolist()


print(json.dumps([by_triton(binary=True), by_triton(binary=False), *(asyncio.run(by_kserve(p)) for p in ("v1", "v2"))]))
