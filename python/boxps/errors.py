"""The exceptions that boxps raises besides Python's own."""

__all__ = [
    "BoxPSError",
    "CheckpointError",
    "DataError",
    "DataWarning",
    "DeviceError",
    "GateError",
    "MemoryLimitError",
    "RankError",
    "StateError",
]


class BoxPSError(Exception):
    """The root of all boxps exceptions."""


class DataError(BoxPSError, ValueError):
    """A line of input, a label or a gradient is bad. The table has not changed.

    For a line of input, `file`, `line` (from 1) and, where one is to blame, `slot` say where.
    """

    def __init__(
        self,
        message: str,
        file: str | None = None,
        line: int | None = None,
        slot: str | None = None,
    ) -> None:
        super().__init__(message)
        self.file = file
        self.line = line
        self.slot = slot


class StateError(BoxPSError):
    """A call came out of order, such as `begin_pass` before a load."""


class CheckpointError(BoxPSError):
    """A saved model cannot be written or read, or a file of the SSD tier cannot be read back."""


class MemoryLimitError(BoxPSError, MemoryError):
    """The rows in use at once, or the index, do not fit in the config's `memory_limit`."""


class DeviceError(BoxPSError):
    """The device that was asked for cannot be used."""


class RankError(BoxPSError):
    """Another rank has died, has failed, is out of step, or has not answered in time."""


class GateError(BoxPSError):
    """A job has stopped at a pass that is unlike the recent past, or whose model is not finite.

    Nothing of that pass was saved. The message says how to go on.
    """


class DataWarning(UserWarning):
    """The input can be read, but is probably not what was meant."""
