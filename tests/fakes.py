"""A fake restorer and prior source, for testing file handling without a network."""

from types import SimpleNamespace

import numpy as np

from awr_jax.inference.job_runner import Options, restore_files
from awr_jax.inference.jobs import plan_jobs
from awr_jax.inference.restorer import Restoration, WindowedRestoration

FAKE_DIGEST = "0123456789abcdef" * 4


def mark_corner(rgb):
    """Changes one pixel of an integer image by 16 levels, so that it counts as restored."""
    marked = rgb.copy()
    marked[0, 0] ^= 16 * (np.iinfo(rgb.dtype).max // 255)
    return marked


class FakeRestorer:
    """Applies `transform`, even to masked pixels, and records its `inputs` and `masks`."""

    weights = SimpleNamespace(config=None, digest=FAKE_DIGEST)

    def __init__(self, transform=mark_corner):
        self.transform, self.inputs, self.masks = transform, [], []

    def perceive(self, image):
        return None

    def restore(self, image, prior=None, amount=1.0, mask=None):
        self.inputs.append(image)
        self.masks.append(mask)
        return Restoration(self.transform(image), self.perceive(image))

    def restore_windows(self, read_window, height, width, prior=None, amount=1.0):
        def restore_strips():
            for top in range(0, height, 100):
                rows = slice(top, min(top + 100, height))
                image, mask = read_window(rows, slice(0, width))
                yield rows, self.restore(image, mask=mask).pixels

        return WindowedRestoration(None, restore_strips())

    def stream(self, prior=None, smoothing=0.0, amount=1.0):
        def restore_frame(frame, seconds):
            return self.restore(frame).pixels

        restore_frame.probabilities = None
        return restore_frame


def run_restore(
    paths, output_directory, restorer=None, *, file_format=None, prior=None, key="", **options
):
    """Restores `paths`, and returns the results as `written`, `skipped` and `failed`."""
    jobs = plan_jobs(paths, output_directory, file_format).jobs
    priors = SimpleNamespace(prior_for=lambda _: prior, prior_for_pixels=lambda _: prior)
    restorer, options = restorer or FakeRestorer(), Options(key, **options)
    outcome = SimpleNamespace(written=[], skipped=[], failed=[])
    for result in restore_files(jobs, output_directory, restorer, priors, options):
        successes = outcome.skipped if result.is_skipped else outcome.written
        (outcome.failed if result.status == "failed" else successes).append(result)
    return outcome
