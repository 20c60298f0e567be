import numpy as np
import pytest

from deltastore.kernels import scatter, split_planes


@pytest.mark.parametrize("shape", [(), (1,), (3,), (16,), (65,), (2, 5)])
@pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
@pytest.mark.parametrize("step", [1, 2])
def test_scatter_is_numpys_assignment(shape, dtype, step):
    random = np.random.default_rng(0)
    whole = random.integers(99, size=(200, *shape)).astype(dtype)
    expected, ids = whole.copy(), np.sort(random.choice(100, 41, replace=False))
    values = random.integers(99, size=(82, *shape)).astype(dtype)[::step][:41]
    expected[::step][ids] = values
    scatter(whole[::step], ids, values)
    assert np.array_equal(whole, expected)


@pytest.mark.parametrize("bad", [-1, 4])
def test_scatter_writes_nothing_outside(bad):
    whole = np.zeros((6, 2), "f4")
    with pytest.raises(IndexError):
        scatter(whole[1:5], np.array([bad]), np.ones((1, 2), "f4"))
    assert not whole.any()


@pytest.mark.parametrize("count", [1, 31, 32, 33, 1000])
def test_planes(count):
    words, out = (
        np.random.default_rng(0).integers(256, size=4 * count, dtype="u1"),
        np.zeros((4, count), "u1"),
    )
    split_planes(words, out)
    assert np.array_equal(out, words.reshape(-1, 4).T)
