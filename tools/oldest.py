"""Prints the oldest version that the package allows of each dependency, as pip's requirements."""

import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    name, oldest = requirement.split(">=")
    print(f"{name}=={oldest}")
