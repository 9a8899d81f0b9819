import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler

from nearvote.contract import InvalidInputError
from nearvote.features.normalization import fit_normalization

SCALERS = {
    "none": FunctionTransformer(),
    "center": StandardScaler(with_std=False),
    "minmax": MinMaxScaler(),
    "standardize": StandardScaler(),
}
ROWS = np.random.default_rng(0).uniform(0, 255, (300, 7))
every_method = pytest.mark.parametrize("method", SCALERS)


@every_method
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 2, 300])
def test_it_agrees_with_scikit_learn_and_clips_nothing(method, dtype, count):
    references, queries = ROWS[:count].astype(dtype), ROWS * 3 - 200
    references[:, 2] = 9
    offset, scale = fit_normalization([references], method)
    expected = SCALERS[method].fit(references.astype(float)).transform(queries)
    np.testing.assert_allclose((queries - offset) * scale, expected, rtol=1e-11, atol=1e-11)


@every_method
@pytest.mark.parametrize("value", [0, 0.1, 1 / 3, -1e15])
def test_a_constant_coordinate_gets_scale_1(method, value):
    offset, scale = fit_normalization([np.full((1001, 1), value, float)], method)
    assert (offset.tolist(), scale.tolist()) == ([0 if method == "none" else value], [1])


@pytest.mark.parametrize("method", ["minmax", "standardize"])
def test_a_huge_offset_does_not_spoil_the_spread(method):
    whole = np.rint(ROWS)
    np.testing.assert_allclose(*(fit_normalization([rows], method).scale for rows in (whole + 1e14, whole)), rtol=1e-12)


def test_a_stray_first_row_does_not_spoil_the_spread():
    rows = np.random.default_rng(0).normal(size=(100_000, 2))
    rows[0] = 1e9
    np.testing.assert_allclose(fit_normalization([rows], "standardize").scale, 1 / rows.std(axis=0), rtol=1e-5)


@every_method
@given(cuts=st.lists(st.integers(0, 300), max_size=6))
def test_where_chunks_end_changes_no_bit(method, cuts):
    streamed = fit_normalization(iter(np.split(ROWS, sorted(cuts))), method)
    np.testing.assert_array_equal(streamed, fit_normalization([ROWS], method))


@pytest.mark.parametrize("chunks", [[], [ROWS[:0]]])
def test_no_references_are_refused(chunks):
    with pytest.raises(InvalidInputError, match="0 references"):
        fit_normalization(chunks, "center")
