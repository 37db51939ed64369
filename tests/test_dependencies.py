"""Every dependency has a lower bound. Run this module to print them as pins, which `make oldest` installs."""

import pathlib
import tomllib

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
GROUPS = (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
REQUIREMENTS = [Requirement(line) for group in GROUPS for line in group]


def lower_bound(requirement):
    return next((each.version for each in requirement.specifier if each.operator == ">="), None)


@pytest.mark.parametrize("requirement", REQUIREMENTS, ids=lambda requirement: requirement.name)
def test_a_dependency_has_a_lower_bound(requirement):
    assert lower_bound(requirement)


if __name__ == "__main__":
    for each in REQUIREMENTS:
        print(f"{each.name}=={lower_bound(each)}" + (f"; {each.marker}" if each.marker else ""))
