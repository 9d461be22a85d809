"""The API's tests run on both databases."""

import pytest


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def database_kind(request):
    return request.param


@pytest.fixture(scope="module")
def server(request, shared_servers, database_kind):
    return shared_servers(request, database_kind)
