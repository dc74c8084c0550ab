"""What libhdfs is asked to connect to, whichever pyarrow stands between."""

import os
import subprocess
import sys

import pytest

from helpers import run_python

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(sys.platform != "linux", reason="builds a shared library"),
]

# Pyarrow looks for these when it loads the library.
UNUSED = """
    hdfsNewBuilder hdfsBuilderSetKerbTicketCachePath hdfsBuilderSetForceNewInstance
    hdfsCreateDirectory hdfsDelete hdfsDisconnect hdfsExists hdfsFreeFileInfo hdfsGetCapacity
    hdfsGetUsed hdfsGetPathInfo hdfsListDirectory hdfsChown hdfsChmod hdfsCloseFile hdfsFlush
    hdfsOpenFile hdfsRead hdfsSeek hdfsTell hdfsWrite
"""
# It prints its settings, and connects to nothing.
LIBHDFS = r"""
#include <stdio.h>
void hdfsBuilderSetNameNode(void* _, const char* name) { dprintf(1, "%s", name); }
void hdfsBuilderSetNameNodePort(void* _, unsigned short port) { dprintf(1, " %d", port); }
void hdfsBuilderSetUserName(void* _, const char* user) { dprintf(1, " as %s", user); }
int hdfsBuilderConfSetStr(void* _, const char* key, const char* value) {
    return dprintf(1, " %s=%s", key, value), 0;
}
void* hdfsBuilderConnect(void* _) { return dprintf(1, "\n"), NULL; }
""" + "".join(f"void* {name}() {{ return NULL; }}" for name in UNUSED.split())

# To libhdfs, the bare name `default` is the file system of Hadoop's own settings.
CONNECTIONS = {
    "hdfs:/a": "default 0",
    "hdfs:///a": "default 0",
    "hdfs://me@default/a?replication=2&dfs.x=y": "default 0 as me dfs.x=y",
    "hdfs://me@cluster:9000/a": "hdfs://cluster 9000 as me",
    "viewfs://cluster/a": "viewfs://cluster 0",
}


def test_a_path_without_a_host_is_on_hadoop_s_default_file_system(tmp_path, monkeypatch):
    (server := tmp_path / "lib" / "server").mkdir(parents=True)
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc", "-"]
    subprocess.run([*compiler, "-o", server / "libjvm.so"], input=LIBHDFS, text=True, check=True)
    (tmp_path / "libhdfs.so").symlink_to(server / "libjvm.so")
    monkeypatch.delenv("HADOOP_HOME", raising=False)
    for name in ("JAVA_HOME", "ARROW_LIBHDFS_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    script = """
        import contextlib, sys
        for path in sys.argv[1:]:
            with contextlib.suppress(boxps.CheckpointError):
                boxps.ServingTable(path)
    """
    connections = run_python(script, *CONNECTIONS).splitlines()
    assert connections == list(CONNECTIONS.values())
