"""Flicker in a restored pan, with and without smoothing, and the recovery after a cut.

python -m benchmarks.video_flicker [--weights W]
"""

import argparse
import tempfile
from pathlib import Path

import av
import numpy as np
import skimage.data

from awr_jax import cli
from awr_jax.images.rgb import read_rgb, write_rgb
from awr_jax.serialization.weights import DEFAULT_WEIGHTS

SIZE, PAN_STEP, FRAME_COUNT, FRAMES_AFTER_CUT = 256, 4, 48, 4
BLOCK_SIZE = 32  # Flicker is a change in the tone of whole regions, not of single pixels.


def create_hazy_pan(photo: np.ndarray, count: int) -> list[np.ndarray]:
    transmission = np.linspace(0.35, 0.7, SIZE)[:, None, None]
    top = (len(photo) - SIZE) // 2
    hazy = photo[top : top + SIZE] * transmission + 215 * (1 - transmission)
    return [
        hazy[:, PAN_STEP * n : PAN_STEP * n + SIZE].round().astype(np.uint8) for n in range(count)
    ]


def write_lossless_video(path: Path, frames: list[np.ndarray]) -> None:
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", 24, width=SIZE, height=SIZE, pix_fmt="bgr0")
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())


def measure_flicker(frames: np.ndarray) -> float:
    """Returns the mean change of a scene block between consecutive `frames`, in 8-bit levels."""
    change = (frames[1:, :, :-PAN_STEP] - frames[:-1, :, PAN_STEP:])[:, :, : SIZE - BLOCK_SIZE]
    blocks = change.reshape(len(change), SIZE // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE, 3).mean(
        axis=(2, 4)
    )
    return float(np.abs(blocks).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default=DEFAULT_WEIGHTS)
    weights = parser.parse_args().weights
    photos = {name: getattr(skimage.data, name)() for name in ("astronaut", "coffee", "rocket")}
    second_scene = create_hazy_pan(skimage.data.chelsea(), FRAMES_AFTER_CUT)
    with tempfile.TemporaryDirectory() as name:
        clips = Path(name) / "clips"
        write_rgb(clips / "still.png", second_scene[-1])
        for scene, photo in photos.items():
            write_lossless_video(
                clips / f"{scene}.mkv", create_hazy_pan(photo, FRAME_COUNT) + second_scene
            )
        for smoothing in ("0", "0.5"):
            output_directory = Path(name) / smoothing
            flags = ["-o", str(output_directory), "--weights", weights, "--smoothing", smoothing]
            assert cli.main(["restore", str(clips), *flags]) == 0
            for scene in photos:
                with av.open(str(output_directory / f"{scene}.mkv")) as file:
                    decoded = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
                frames = np.array(decoded, float)
                error = np.square(frames[-1] - read_rgb(output_directory / "still.png")).mean()
                match = f"{10 * np.log10(255**2 / error):.1f} dB" if error else "exactly"
                flicker = measure_flicker(frames[:FRAME_COUNT])
                print(
                    f"smoothing {smoothing}, {scene}: flicker {flicker:.3f}; "
                    f"the third frame after the cut matches the still {match}"
                )


if __name__ == "__main__":
    main()
