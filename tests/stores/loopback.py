"""Serves a WSGI application on loopback, and lets `Requests` refuse any request to it."""

import threading
from contextlib import contextmanager

from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

from stores.requests import Verdict


class _Quiet(WSGIRequestHandler):
    disable_nagle_algorithm = True

    def log(self, *_):
        pass


@contextmanager
def serving(application, requests, describe, refusal):
    """Yields the port. `describe` gives a request's operation and path."""

    def guarded(environ, start):
        request = Request(environ)
        verdict = requests.judge(*describe(request))
        if verdict == Verdict.SERVE:
            return application(environ, start)
        if verdict == Verdict.LOSE_REPLY:
            Response.from_app(application, environ, buffered=True)
        else:
            request.get_data()
        # The clients retry a 5xx by themselves, and give up at once on this.
        return Response(refusal, 403)(environ, start)

    server = make_server("127.0.0.1", 0, guarded, threaded=True, request_handler=_Quiet)
    thread = threading.Thread(target=server.serve_forever, args=[0.02])
    thread.start()
    try:
        yield server.port
    finally:
        server.shutdown()
        thread.join()
