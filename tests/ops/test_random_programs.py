import pytest
from random_programs import check_program

import mpipar as mp

pytestmark = pytest.mark.meshes


@pytest.mark.mpi
@pytest.mark.parametrize("batch", [0, *(pytest.param(batch, marks=pytest.mark.slow) for batch in (1, 2))])
def test_random_programs_agree_with_numpy(batch):
    """Each rank count gets its own 60 programs. All run eagerly, and four in five also through C."""
    first = 1000 * mp.world_size() + 20 * batch
    for seed in range(first, first + 20):
        check_program(seed, compiled=seed % 5 != 0)


def test_the_comparison_notices_a_wrong_gradient(monkeypatch):
    monkeypatch.setattr("mpipar._ops.activations._gelu_gradient", lambda g, result, x: [g])
    with pytest.raises(AssertionError) as failure:
        for seed in range(200):
            check_program(seed, compiled=False)
    assert "gradient of" in str(failure.value.__cause__)


def test_a_scalar_and_a_vector_of_one_element_do_not_share_a_loop():
    assert mp.jit(lambda x: mp.exp(mp.broadcast_to(x * 0, 1)).sum(0) + x)(mp.tensor(2.0)).item() == 3
