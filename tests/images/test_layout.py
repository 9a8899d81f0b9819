import numpy as np
import pytest

from nearvote.contract import InvalidInputError
from nearvote.images import channels_last

IMAGES = np.arange(2 * 5 * 6 * 3).reshape(2, 5, 6, 3)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (IMAGES, IMAGES),
        (IMAGES.transpose(0, 3, 1, 2), IMAGES),
        (IMAGES[..., :1], IMAGES[..., 0]),
        (IMAGES[:, None, :, :, 0], IMAGES[..., 0]),
        (IMAGES[..., 0], IMAGES[..., 0]),
        (IMAGES[:, 0, :, 0], IMAGES[:, 0, :, 0]),
        (IMAGES[:, :4, :4], IMAGES[:, :4, :4]),
        (IMAGES[..., :2].transpose(0, 3, 1, 2), IMAGES[..., :2]),
    ],
)
def test_channels_move_last_without_a_copy(given, expected):
    result = channels_last(given)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert np.shares_memory(result, IMAGES)


@pytest.mark.parametrize("shape", [(2, 3, 8, 3), (2, 1, 8, 3), (2, 4, 8, 4)])
def test_an_ambiguous_shape_is_an_error(shape):
    with pytest.raises(InvalidInputError, match="ambiguous"):
        channels_last(np.zeros(shape))


@pytest.mark.parametrize("shape", [(5,), (2, 8, 8, 8), (2, 3, 8, 8, 3)])
def test_any_other_shape_is_named(shape):
    with pytest.raises(InvalidInputError) as caught:
        channels_last(np.zeros(shape))
    assert str(shape) in str(caught.value)
