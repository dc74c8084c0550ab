"""A `python` that has imported torch already, which otherwise takes seconds of each process.

A server imports it once, and forks a child for each command. The process that a test starts only
hands over its arguments, environment and streams, and ends as that child does. If it is killed, so
is the child, but no other signal gets through. The children have one hash seed, and one thread.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import sys
from pathlib import Path

# `conftest.py` sets it, except for the long tests.
is_enabled = False


def executable():
    """Takes a script, `-c` or `-m`, as `sys.executable` does."""
    return _start_server() if is_enabled else sys.executable


def kill_with_descendants(pid):
    """Torchrun gives each rank a session of its own, so no process group holds them all."""
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listing.read_text().split())
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for child in children:
        kill_with_descendants(child)


@functools.cache
def _start_server():
    import atexit
    import shlex
    import shutil
    import subprocess
    import tempfile

    folder = Path(tempfile.mkdtemp(prefix="warm-python-"))
    address, wrapper = str(folder / "socket"), folder / "python"
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-u", __file__, "serve", str(listener.fileno())],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(lambda: (server.kill(), server.communicate()))
    command = shlex.join([sys.executable, "-IS", __file__, address])
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o700)
    return str(wrapper)


def _ask(address, arguments):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        socket.send_fds(link, [b"\n"], [0, 1, 2])
        link.sendall(f"{json.dumps([arguments, dict(os.environ), str(Path.cwd())])}\n".encode())
        status = int(link.makefile().readline())
    if status < 0:
        signal.raise_signal(-status)
    sys.exit(status)


def _serve(descriptor):
    """Returns only in a child, with its arguments."""
    import gc
    import select

    # It is only for GPUs, and would report the frozen objects as leaks.
    sys.modules["triton"] = None
    import torch._dynamo
    import torch.distributed.run  # noqa: F401

    # Or each child would go through all those modules when it collects garbage, and at its exit.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as listener:
        # Its stdin ends when the tests do, however they end.
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            link, _ = listener.accept()
            if not os.fork():
                break
            link.close()
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, *_ = socket.recv_fds(link, 1, 3)
    with link.makefile() as lines:
        arguments, environment, folder = json.loads(lines.readline())
    if child := os.fork():
        os.closerange(min(streams), max(streams) + 1)
        _watch(child, link)
    link.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


def _watch(child, link):
    import threading

    def kill_when_closed():
        link.recv(1)
        kill_with_descendants(child)

    threading.Thread(target=kill_when_closed).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        link.sendall(b"%d\n" % status)
    os._exit(0)


def _run(arguments):
    import runpy
    import types

    import numpy as np
    import torch

    torch.seed()
    np.random.seed()  # noqa: NPY002
    first, *rest = arguments[1:] if arguments[0] == "-u" else arguments
    home = Path.cwd() if first in ("-c", "-m") else Path(first).resolve().parent
    sys.path[:1] = [str(home), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        return
    # Unlike runpy's, its objects then live until the interpreter exits.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first != "-c":
        main.__file__ = first
    exec(compile(rest[0] if first == "-c" else Path(first).read_text(), first, "exec"), vars(main))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _run(_serve(int(sys.argv[2])))
    else:
        _ask(sys.argv[1], sys.argv[2:])
