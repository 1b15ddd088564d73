"""Each small program, against eager: evaluated at every level, compiled, and run."""

import pytest

import mlc
from mlc.dialects.levels import LEVELS
from tests.programs import PROGRAMS
from tests.support import check, check_compiled

pytestmark = pytest.mark.parametrize("name", PROGRAMS)


def test_emitted_kernels_give_eagers_results(name, device, target):
    check_compiled(*PROGRAMS[name](), device, target)


def test_every_level_evaluates_parses_back_and_compiles(name, target):
    model, args = PROGRAMS[name]()
    program = mlc.lower(model, args, target=target, strict=True)
    sources = program.emit()
    for level in LEVELS:
        program = program.lower(level)
        check(program.evaluate, model, args)
        assert mlc.Program.parse(str(program)).emit() == sources, level
    assert all(cubin.startswith(b"\x7fELF") for cubin in program.build().cubins().values())
