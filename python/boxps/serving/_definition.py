"""`ServerDef`: a server's place in its cluster, in TensorFlow's wire format."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self, TypeAlias

from boxps import _arguments
from boxps._protobuf import message_class

Cluster: TypeAlias = Mapping[str, Sequence[str] | Mapping[int, str]]

_MAX_INT32 = 2**31 - 1
MAX_PORT = 65_535
_MESSAGES = """
name: "server.proto"
syntax: "proto3"
message_type {
  name: "Server"
  field { name: "cluster" number: 1 type_name: "Cluster" }
  field { name: "job_name" number: 2 type: TYPE_STRING }
  field { name: "task_index" number: 3 type: TYPE_INT32 }
  field { name: "protocol" number: 5 type: TYPE_STRING }
  field { name: "port" number: 6 type: TYPE_INT32 }
}
message_type {
  name: "Cluster"
  field { name: "job" number: 1 type_name: "Job" label: LABEL_REPEATED }
}
message_type {
  name: "Job"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "tasks" number: 2 type_name: "TasksEntry" label: LABEL_REPEATED }
  nested_type {
    name: "TasksEntry"
    field { name: "key" number: 1 type: TYPE_INT32 }
    field { name: "value" number: 2 type: TYPE_STRING }
    options { map_entry: true }
  }
}
"""


@dataclass(frozen=True)
class ServerDef:
    """Which task of which job a server is.

    Attributes:
        cluster: For each job, its tasks' `"host:port"`, as a list or by index. It is kept by index.
        job_name: The tasks of this job share the keys. Other jobs play no part.
        protocol: Only `"grpc"` is served.
        port: If not 0, the port to bind in place of the task's own.
    """

    cluster: Cluster
    job_name: str
    task_index: int = 0
    protocol: str = "grpc"
    _: KW_ONLY
    port: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.cluster, Mapping):
            raise TypeError(f"cluster must be a dict, not {type(self.cluster).__name__}")
        jobs = {
            name: _by_index(self.cluster[name]) for name in _arguments.names("jobs", self.cluster)
        }
        object.__setattr__(self, "cluster", jobs)
        _arguments.instance("job_name", self.job_name, str)
        _arguments.instance("protocol", self.protocol, str)
        _arguments.integer("task_index", self.task_index, 0, _MAX_INT32)
        _arguments.integer("port", self.port, 0, MAX_PORT)

    @classmethod
    def from_bytes(cls, serialized: bytes) -> Self:
        """Raises `TypeError` if they are not a ServerDef. Fields that it lacks are ignored."""
        from google.protobuf.message import DecodeError

        try:
            found = message_class(_MESSAGES, "Server").FromString(serialized)
        except DecodeError as error:
            raise TypeError(f"the bytes are not a serialized ServerDef: {error}") from None
        cluster = {job.name: dict(job.tasks) for job in found.cluster.job}
        if len(cluster) < len(found.cluster.job):
            raise ValueError("two jobs of the cluster have one name")
        return cls(cluster, found.job_name, found.task_index, found.protocol, port=found.port)

    def to_bytes(self) -> bytes:
        """As TensorFlow would serialize it."""
        jobs = [{"name": name, "tasks": self.cluster[name]} for name in sorted(self.cluster)]
        message = message_class(_MESSAGES, "Server")(**vars(self) | {"cluster": {"job": jobs}})
        return bytes(message.SerializeToString(deterministic=True))


def tasks_of(server_def: ServerDef) -> dict[int, str]:
    """The address of each task of its job, by index."""
    if server_def.protocol != "grpc":
        raise ValueError(f"the protocol must be 'grpc', not {server_def.protocol!r}")
    if not server_def.cluster.get(server_def.job_name):
        known = ", ".join(server_def.cluster) or "none"
        raise ValueError(f"the cluster has no job {server_def.job_name!r}; its jobs are: {known}")
    return _by_index(server_def.cluster[server_def.job_name])


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_host = host and not set(host) & set("/@?# ") and (":" not in host or host[0] == "[")
    if not (is_host and port.isascii() and port.isdigit() and int(port) <= MAX_PORT):
        raise ValueError(f"an address must be host:port, not {address!r}")
    return host, int(port)


def _by_index(tasks: Sequence[str] | Mapping[int, str]) -> dict[int, str]:
    pairs = (
        tasks.items() if isinstance(tasks, Mapping) else enumerate(_arguments.items("a job", tasks))
    )
    checked = {
        _arguments.integer("a task's index", index, 0, _MAX_INT32): _arguments.instance(
            "an address", address, str
        )
        for index, address in pairs
    }
    return dict(sorted(checked.items()))
