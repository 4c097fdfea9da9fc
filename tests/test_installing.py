import pytest
from packaging.requirements import Requirement

from caption_common.messages import PACKAGES
from tests.paths import ROOT


def lines_of(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text(encoding="utf-8").splitlines())
    return list(filter(None, lines))


@pytest.mark.parametrize("installed", ["2.9.1+cpu", "2.12.0+cpu", "2.13.0+cpu"])
def test_the_constraints_leave_an_installed_cpu_build_of_torch_alone(installed):
    (torch,) = (one for one in map(Requirement, lines_of("constraints.txt")) if one.name == "torch")
    assert installed in torch.specifier
    assert max(torch.specifier.filter(["2.12.0", "2.13.0", "2.14.1"])) == "2.13.0"  # What a new environment gets.


def test_an_image_gets_nothing_of_the_clone_but_the_package():
    first, *rules = lines_of(".dockerignore")
    let_in = {rule[1:] for rule in rules if rule.startswith("!")}
    assert first == "*"
    assert let_in == {*PACKAGES, "setup.py", "pyproject.toml", "constraints.txt", "README.md", "LICENSE"}
    last_stage = "\n".join(lines_of("Dockerfile")).rpartition("FROM ")[2].splitlines()
    assert [line for line in last_stage if line.startswith(("COPY", "ADD"))] == ["COPY --from=build /wheel /wheel"]
