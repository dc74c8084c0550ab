"""Keeps a job within its container's limits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from boxps import _container
from boxps._data.fs.paths import locate
from boxps.errors import MemoryLimitError
from boxps.trainer._job.options import Job


@contextmanager
def within_limits(job: Job) -> Iterator[None]:
    with ExitStack() as stack:
        if _container.cpu_quota() is not None:
            import pyarrow as pa

            threads = pa.cpu_count, pa.set_cpu_count, job.threads or 1
            stack.enter_context(_container.threads_within_quota(*threads))
        stack.enter_context(_container.watching_memory())
        try:
            yield
        except MemoryLimitError:
            raise
        except MemoryError as error:
            raise MemoryLimitError(f"{str(error) or 'out of memory'}; {_advice(job)}") from error


def _advice(job: Job) -> str:
    if job.config.get("memory_limit") is None:
        advice = "pass --memory-limit and --ssd-path to keep part of the table on an SSD"
    else:
        advice = "lower --memory-limit, which counts only the table"
    if job.out is None:
        return f"{advice}, or lower --pass-rows"
    return f"{advice}. What {locate(job.out)} has is intact, and the job resumes from there"
