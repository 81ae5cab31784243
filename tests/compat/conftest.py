import pytest

from mpipar.compat import mindspore as ms


@pytest.fixture
def mindspore_defaults():
    yield
    ms.reset_auto_parallel_context()
    ms.reset_cost_model_context()
    ms.set_context(mode=ms.PYNATIVE_MODE, save_graphs=False, device_target="CPU")
