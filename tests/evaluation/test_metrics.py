import numpy as np
import pytest
import scipy.io
import skimage.data
from scipy import ndimage, stats
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from awr_jax.errors import UserError
from awr_jax.evaluation import niqe
from awr_jax.metrics import compute_scores

SSIM_OPTIONS = {
    "data_range": 255,
    "gaussian_weights": True,
    "sigma": 1.5,
    "use_sample_covariance": False,
}


# Scores are computed in bands of 256 rows, so these heights end around a band boundary.
@pytest.mark.parametrize("height", [11, 100, 256, 257, 266, 267, 512])
def test_scores_match_scikit_image(height):
    target = skimage.data.astronaut()[:height, 200:263]
    noise = np.random.default_rng(0).normal(8, 15, target.shape)
    image = (target + noise).clip(0, 255).astype(np.uint8)
    lumas = [rgb2ycbcr(pixels)[..., 0] for pixels in (target, image)]
    expected = [
        peak_signal_noise_ratio(target, image, data_range=255),
        structural_similarity(target, image, channel_axis=2, **SSIM_OPTIONS),
        peak_signal_noise_ratio(*lumas, data_range=255),
        structural_similarity(*lumas, **SSIM_OPTIONS),
    ]
    assert list(compute_scores(image, target)) == pytest.approx(expected, abs=1e-9)


def test_identical_images_have_finite_scores():
    image = skimage.data.astronaut()[:20, :20]
    assert list(compute_scores(image, image)) == pytest.approx([100, 1, 100, 1])


def test_niqe_rises_with_blur_and_noise():
    model, photo = niqe.load_niqe_model(niqe.BUILT_IN_MODEL), skimage.data.chelsea()
    noise = np.random.default_rng(0).normal(0, 20, photo.shape)
    noisy = (photo + noise).clip(0, 255).astype(np.uint8)
    blurred = ndimage.gaussian_filter(photo, (2, 2, 0))
    clean_score = niqe.compute_niqe(photo, model)
    assert clean_score < 4
    for degraded in (noisy, blurred, np.zeros_like(photo), np.full_like(photo, 77)):
        assert clean_score + 3 < niqe.compute_niqe(degraded, model) < np.inf
    assert np.isfinite(niqe.compute_niqe(photo[:96, :96], model))


@pytest.mark.parametrize(("shape", "left", "right"), [(0.8, 1, 1), (2, 0.5, 1.5)])
def test_niqe_recovers_asymmetric_gaussian_parameters(shape, left, right):
    rng = np.random.default_rng(0)
    magnitudes = np.abs(stats.gennorm.rvs(shape, size=(1, 500, 500), random_state=rng))
    is_left = rng.random(magnitudes.shape) < left / (left + right)
    actual = niqe._fit_asymmetric_gaussian(magnitudes * np.where(is_left, -left, right))
    assert np.concatenate(actual) == pytest.approx([shape, left, right], rel=0.02)


def test_niqe_model_is_read_from_mat_file(tmp_path):
    expected = niqe.fit_niqe_model([skimage.data.chelsea()])
    arrays = {"mu_prisparam": expected.mean, "cov_prisparam": expected.covariance}
    scipy.io.savemat(tmp_path / "model.mat", arrays)
    np.testing.assert_equal(niqe.load_niqe_model(tmp_path / "model.mat"), expected)
    for content in (b"", b"not a model" * 20):
        (tmp_path / "invalid.mat").write_bytes(content)
        with pytest.raises(UserError, match=r"invalid\.mat is not a NIQE model"):
            niqe.load_niqe_model(tmp_path / "invalid.mat")
