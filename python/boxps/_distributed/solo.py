"""Work that one rank does while the others wait, and in which it must therefore call none."""

from contextvars import ContextVar

# Whether this thread is running a network to export its graph, or to make its probes.
is_exporting = ContextVar("is_exporting", default=False)
