import socket

import pytest


@pytest.fixture(autouse=True, scope="package")
def _isolated():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("these contact outside addresses unless they run in a namespace; use `make test-engines`")
