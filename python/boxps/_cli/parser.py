"""An argument parser whose errors are one line."""

import argparse
import re
from typing import Any, NoReturn

from boxps import _arguments
from boxps._data.fs import remote


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # A script's abbreviation would break on the day that a new flag starts the same way.
        super().__init__(**settings, allow_abbrev=False)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """Refuses what is left over here, where the command's own flags are known."""
        options, others = super().parse_known_args(args, namespace)
        if flags := [other.partition("=")[0] for other in others if other.startswith("--")]:
            known = [flag.removeprefix("--") for flag in self._option_string_actions]
            meant = _arguments.closest(flags[0].removeprefix("--"), known)
            self.error(f"{flags[0]} is not an option" + (f"; is it --{meant}?" if meant else ""))
        if others:
            self.error(f"unexpected arguments: {' '.join(others)}")
        return options, []

    def error(self, message: str) -> NoReturn:
        # It may quote an argument, and that may have credentials. A huge one is left out entirely,
        # since a part of it could not be searched for them.
        shown = _arguments.shortened(remote.redact(re.sub(r"\S{1000,}", "...", message)))
        self.exit(2, f"{self.prog}: error: {shown} (see {self.prog} --help)\n")
