"""Replaces attributes for a while. Benchmarks use the stand-in too, where pytest may be absent."""

from contextlib import ExitStack


class Patch(ExitStack):
    def setattr(self, owner: object, name: str, value: object) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
