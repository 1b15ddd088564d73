import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory, worker_id):
    """One fresh cache for the whole run, and IR that is verified after every pass."""
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLC_CACHE_DIR", str(base / "cache"))
        patch.setenv("TRITON_CACHE_DIR", str(base / "triton"))
        patch.setenv("MLC_DEBUG", "3")
        patch.delenv("MLC_DUMP_DIR", raising=False)
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def device(request):
    return request.param


@pytest.fixture(params=["cuda", "triton"])
def target(request):
    return request.param
