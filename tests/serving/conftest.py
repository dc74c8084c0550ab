from contextlib import ExitStack, closing

import pytest

import boxps
from http_helpers import Link


@pytest.fixture
def serve_http():
    """Starts a server with HTTP on a free port, of an empty live table unless told otherwise."""
    for library in ("httptools", "prometheus_client", "uvicorn", "uvloop"):
        pytest.importorskip(library)
    with ExitStack() as stack:

        def start(source=None, **options):
            source = boxps.BoxWrapper(0).table if source is None else source
            server = boxps.Server.create_local_server(source, http_port=0, **options)
            return stack.enter_context(server)

        yield start


@pytest.fixture
def connect(serve_http):
    """Opens a connection to a server or a URL. It is closed before the server stops."""
    with ExitStack() as stack:
        yield lambda server, **options: stack.enter_context(
            closing(Link(getattr(server, "http_url", server), **options))
        )
