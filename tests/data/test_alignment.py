import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample

from recognition.data import ALIGNMENT_TEMPLATE, align_face, open_photo
from recognition.data.images import to_tensor
from recognition.data.photo import align_picture
from recognition.errors import InputError
from tests.data.makers import drawn, read_landmarks, write_files


@pytest.mark.parametrize(("seed", "size"), [(0, 112), (1, 112), (2, 56)])
def test_alignment_is_the_least_squares_similarity(seed, size):
    generator = np.random.default_rng(seed)
    image = to_tensor(drawn(seed, (20, 24)).resize((250, 300)))
    points = ALIGNMENT_TEMPLATE @ [[1.3, 0.3], [-0.3, 1.3]] + generator.normal(60, 2, (5, 2))
    rows = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, *shift = np.linalg.lstsq(rows, ALIGNMENT_TEMPLATE.ravel() * size / 112, rcond=None)[0]
    targets = np.stack(np.meshgrid(np.arange(size), np.arange(size)), -1)
    sources = (targets - shift) @ np.linalg.inv([[a, b], [-b, a]])
    grid = torch.tensor(sources / [249, 299] * 2 - 1)[None]
    expected = grid_sample(image[None].double(), grid, align_corners=True)[0]
    found = to_tensor(align_picture(open_photo(image).picture(), points, size))
    np.testing.assert_allclose(found, expected, atol=1.001)
    # This one first averages what it shrinks to under a half.
    np.testing.assert_allclose(align_face(image, points, size), expected, atol=2)


def test_what_lies_outside_the_image_is_black():
    white = torch.full((3, 112, 112), 255, dtype=torch.uint8)
    aligned = align_face(white, ALIGNMENT_TEMPLATE - [10, 0])
    assert aligned[:, :, :10].max() == 0
    assert aligned[:, :, 10:].min() == 255


@pytest.mark.parametrize("points", [np.ones((5, 2)), np.ones((4, 2)), np.full((5, 2), np.nan)])
def test_unusable_landmarks(points):
    with pytest.raises(InputError, match="andmarks"):
        align_face(drawn(0), points)


@pytest.mark.parametrize(
    "text",
    [
        "a b.jpg 0 1 2 3 4 5 6 7 8 9 0.99",
        "202599\nlefteye_x lefteye_y\na b.jpg 0 1 2 3 4 5 6 7 8 9",
        "x1,x2,x3,x4,x5,y1,y2,y3,y4,y5,file\n0,2,4,6,8,1,3,5,7,9,a b.jpg",
    ],
)
def test_landmark_layouts(tmp_path, text):
    landmarks = read_landmarks(write_files(tmp_path, {"points": text}) / "points")
    assert landmarks["a b.jpg"].tolist() == np.arange(10).reshape(5, 2).tolist()


@pytest.mark.parametrize(
    "line",
    [
        "b.jpg 1 2 3",
        "b.jpg" + " nan" * 10,
        "b.jpg" + " 1e999" * 10,
        "a.jpg" + " 2" * 10,
        "b.jpg" + " 0.3 0.4 0.7 0.4" * 2 + " 0.5 0.6",
    ],
)
def test_faulty_landmarks_name_their_line(tmp_path, line):
    with pytest.raises(InputError, match="line 2"):
        read_landmarks(write_files(tmp_path, {"points": f"a.jpg{' 1' * 10}\n{line}"}) / "points")


@pytest.mark.parametrize("layout", ["0 {}", "120 {}", "10574 {}", "{} 0.99", "{} 87"])
@pytest.mark.parametrize("squeeze", [1, 0.3])
def test_a_label_before_the_points_is_told_from_a_score_after_them(tmp_path, layout, squeeze):
    points = (ALIGNMENT_TEMPLATE * [squeeze, 1] + [70, 60]).round()
    text = "a.jpg " + layout.format(" ".join(map(str, points.ravel())))
    landmarks = read_landmarks(write_files(tmp_path, {"points": text}) / "points")
    np.testing.assert_array_equal(landmarks["a.jpg"], points)
