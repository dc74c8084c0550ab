"""Starts ranks as real processes that listen on loopback only."""

import contextlib
import datetime
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import warm_python

TESTS = Path(__file__).parent
LOOPBACK = "127.0.0.1"


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def loopback_store(port=0):
    """Torch's own store listens on every interface, unless it is handed a socket."""
    from boxps._distributed.world import store_on

    listener = socket.create_server((LOOPBACK, port))
    return store_on(listener, datetime.timedelta(seconds=120), multi_tenant=True)


def _start(arguments, env, python=None):
    python = python or warm_python.executable()
    # Without OMP_NUM_THREADS, torchrun sets it and says so on stderr.
    env = {"OMP_NUM_THREADS": "1", **os.environ, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    # Scripts in the folders below import the helpers from here.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(TESTS)]))
    # Torchrun starts its ranks with it.
    env["PYTHON_EXEC"] = python
    return subprocess.Popen(
        [python, *map(str, arguments)],
        env={name: str(value) for name, value in env.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def _end(process):
    if process.poll() is None:
        warm_python.kill_with_descendants(process.pid)


def torchrun(ranks, *arguments, timeout=120, env=None):
    """Runs `torchrun --nproc-per-node ranks *arguments` to its end. `env` adds variables."""
    with _start([__file__, "--nproc-per-node", ranks, *arguments], env) as agent:
        try:
            out, error = agent.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            _end(agent)
            late.add_note("\n".join(agent.communicate()))
            raise
        finally:
            _end(agent)
    return subprocess.CompletedProcess(agent.args, agent.returncode, out, error)


def torchrun_on_machines(machines, *arguments, timeout=240):
    """Runs an agent for each machine, with one rank, as `torchrun --nnodes machines` does."""
    env = {"STORE_PORT": free_port(), "BOXPS_RANK_TIMEOUT": timeout // 2}

    def run(machine):
        place = ("--nnodes", machines, "--node-rank", machine, "--local-addr", LOOPBACK)
        return torchrun(1, *place, *arguments, timeout=timeout, env=env | {"MACHINE": machine})

    # Or each thread would start a server.
    warm_python.executable()
    with ThreadPoolExecutor(machines) as threads:
        return list(threads.map(run, range(machines)))


@contextlib.contextmanager
def start_ranks(ranks, *arguments, env=None, python=None):
    """Gives a list of `python *arguments` processes, with torchrun's variables but no agent.

    So nothing ends the others when one dies. Their stdout and stderr are text pipes, and those
    that still run at the end of the `with` block are killed.
    """
    store = loopback_store()
    shared = {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "GROUP_RANK": 0,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": store.port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        # Or rank 0 would open a store of its own.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        **(env or {}),
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            process = _start(arguments, {"RANK": rank, "LOCAL_RANK": rank, **shared}, python)
            processes.append(stack.enter_context(process))
            stack.callback(_end, process)
        yield processes


if __name__ == "__main__":
    import runpy

    _port = int(os.environ.get("STORE_PORT", 0))
    if os.environ.get("MACHINE", "0") == "0":
        # The agent shares a multi-tenant store that its own process already has on that port.
        _store = loopback_store(_port)
        _port = _store.port
    sys.argv[1:1] = ["--master-addr", LOOPBACK, "--master-port", str(_port)]
    runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
