"""`boxps serve`."""

import argparse
import logging
import os
from contextlib import suppress

from boxps._cli import display, process
from boxps._cli import options as common
from boxps.serving import Server, ServerDef
from boxps.serving._http import DEFAULT_NAME
from boxps.serving._server import has_stopped_cleanly

HELP = "serve a run or its exports over the network, and take new ones as they appear"

_TOKEN = "BOXPS_TOKEN"
_PORT = 8815
_MALLOC = {
    # gRPC's threads come and go, and glibc would keep freed memory in an arena for each.
    "MALLOC_ARENA_MAX": 1,
    # Or each large request would pay for fresh pages, which doubles a pull's time.
    "MALLOC_MMAP_THRESHOLD_": 8 << 20,
    "MALLOC_TRIM_THRESHOLD_": 16 << 20,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It prints its address. From Python, boxps.Client(address).predict(records) gives click "
        "probabilities, and .pull(keys) gives rows. With --http it prints that URL on a second "
        "line, and takes POST URL/v1/models/NAME:predict. "
        f"If the variable {_TOKEN} is set, clients must present it as their token."
    )
    add = parser.add_argument
    add("dir", metavar="DIR", help="the --out folder of boxps train, or a folder of exports")
    add("--host", default="127.0.0.1", help="the address to bind (default: %(default)s)")
    add(
        "--port",
        type=int,
        metavar="N",
        help=f"the port for boxps.Client; 0 takes a free one (default: {_PORT}, or 0 with --http)",
    )
    add(
        "--http",
        type=int,
        metavar="PORT",
        help="also serve TensorFlow Serving's REST API on this port; 0 takes a free one",
    )
    add(
        "--name",
        default=DEFAULT_NAME,
        help="the model's name in the routes of --http (default: %(default)s)",
    )
    add(
        "--cluster",
        metavar="HOST:PORT,...",
        help="the addresses of all servers that share the keys, in place of --host",
    )
    add(
        "--task",
        type=int,
        default=0,
        metavar="N",
        help="which address of --cluster this is, counted from 0 (default: 0)",
    )
    add("--tls", nargs=2, metavar=("CERT", "KEY"), help="PEM files for TLS (default: no TLS)")
    add(
        "--tls-roots",
        metavar="FILE",
        help="the certificates to trust in the other servers of --cluster (default: the system's)",
    )
    add("--insecure", action="store_true", help="serve beyond loopback without a token")
    add(
        "--poll",
        type=float,
        default=1.0,
        metavar="SECONDS",
        help="how often to look for new exports in DIR (default: 1)",
    )
    common.add_threads(parser)


def run(options: argparse.Namespace) -> None:
    host = f"[{options.host.strip('[]')}]" if ":" in options.host else options.host
    # Servers that were given different HTTP ports must not collide on one that nobody asked for.
    default_port = _PORT if options.http is None else 0
    own = f"{host}:{default_port if options.port is None else options.port}"
    tasks = [address.strip() for address in (options.cluster or own).split(",")]
    process.tune_malloc(_MALLOC)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # SIGTERM arrives as this, and is the usual way to end a server.
    with suppress(SystemExit):
        server = Server(
            ServerDef({"serve": tasks}, "serve", options.task, port=options.port or 0),
            options.dir,
            token=os.environ.get(_TOKEN),
            tls=options.tls,
            tls_roots=options.tls_roots,
            insecure=options.insecure,
            poll_seconds=options.poll,
            threads=options.threads,
            http_port=options.http,
            name=options.name,
        )
        with suppress(SystemExit), server:
            print("\n".join(filter(None, [server.target, server.http_url])), flush=True)
            if server.http_url:
                route = f"{server.http_url}/v1/models/{options.name}:predict"
                display.note(f'to predict, POST {{"instances": [{{COLUMN: VALUE}}]}} to {route}')
            server.join()
        if not has_stopped_cleanly(server):
            # After the grace period or a second SIGTERM, a normal exit would wait for calls again.
            os._exit(0)
