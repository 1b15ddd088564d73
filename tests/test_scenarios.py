"""Each scenario shows the same, compiled or not."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path

import mlc
from tests.scenarios import SCENARIOS

TOLERANCES = {
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (2e-2, 1e-2),
}


def observe(run, compile, device):
    torch.manual_seed(0)
    return tree_flatten_with_path(run(compile, device))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_agrees_with_eager(name, device, target):
    run, tolerance = SCENARIOS[name]
    expected, expected_structure = observe(run, lambda model, dynamic=None: model, device)
    found, structure = observe(run, partial(mlc.compile, fullgraph=True, target=target), device)
    assert structure == expected_structure
    for (path, ours), (_, eager) in zip(found, expected):
        if not isinstance(eager, torch.Tensor):
            assert ours == eager, path
            continue
        rtol, atol = TOLERANCES.get(eager.dtype, (0, 0))
        if tolerance is not None and eager.is_floating_point():
            rtol = atol = tolerance
        torch.testing.assert_close(
            ours, eager, rtol=rtol, atol=atol, equal_nan=True, msg=partial("{}: {}".format, path)
        )
