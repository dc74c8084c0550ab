"""Fixtures that run a test once on each kind of folder."""

import pytest

import stores
from stores import local


@pytest.fixture(scope="module", params=stores.KINDS)
def store(request):
    with stores.running(request.param) as running:
        running.kind = request.param
        yield running


@pytest.fixture
def disk(tmp_path):
    """A store's files are checked on a copy here, where no fault of the client can hide one."""
    return local.Folder(tmp_path)
