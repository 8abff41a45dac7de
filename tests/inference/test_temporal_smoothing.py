import math

import numpy as np
import pytest
import skimage.data

from awr_jax.inference.temporal_smoothing import StreamRestorer

FRAME = skimage.data.coffee()[::4, ::4]


class RecordingRestore:
    """Perceives `probability` of haze, and records the history and the fraction of each frame."""

    def __init__(self):
        self.probability, self.histories, self.fractions = 0.0, [], []

    def __call__(self, frame, history, choose_fractions):
        self.histories.append(history)
        self.fractions.append(choose_fractions({"haze": self.probability})["haze"])
        return frame, {"haze": self.probability}, {"index": len(self.histories)}


def test_a_step_in_the_weather_is_followed_exponentially():
    restore = RecordingRestore()
    stream = StreamRestorer(restore, smoothing=0.5)
    for index in range(6):
        restore.probability = float(index > 0)
        stream(FRAME, index / 10)
    assert restore.fractions == pytest.approx(1 - np.exp(-np.arange(6) / 5))
    assert restore.histories[0] is None
    assert restore.histories[-1][:2] == ({"index": 5}, pytest.approx(math.exp(-0.2)))
    assert stream.probabilities == {"haze": 1.0}


def test_the_mosaic_is_measured_at_intervals_with_the_same_time_constant():
    restore = RecordingRestore()
    stream = StreamRestorer(restore, smoothing=0.5)
    for index in range(9):
        stream(FRAME, index / 30)
    weights = [history.mosaic_weight for history in restore.histories[1:]]
    assert weights == pytest.approx([1, 1, 1, math.exp(-4 / 15)] * 2)


@pytest.mark.parametrize(
    ("smoothing", "second_frame"), [(0.5, FRAME[::-1]), (0.5, FRAME[1:]), (0, FRAME)]
)
def test_a_cut_a_new_size_or_zero_smoothing_resets_the_averages(smoothing, second_frame):
    restore = RecordingRestore()
    stream = StreamRestorer(restore, smoothing)
    stream(FRAME, 0.0)
    restore.probability = 1.0
    stream(second_frame, 0.04)
    assert restore.fractions == [0, 1]
    assert restore.histories == [None, None]


def test_a_correction_that_starts_abruptly_is_faded_in():
    frame, offsets = np.full((16, 16, 3), 200, np.uint8), iter([0, *[51] * 5])
    stream = StreamRestorer(lambda image, **_: (image - next(offsets), None, None), smoothing=0.5)
    levels = [stream(frame, seconds=index / 2).mean() for index in range(6)]
    assert levels == pytest.approx([200, 187.25, 174.5, 161.75, 149, 149], abs=0.5)
