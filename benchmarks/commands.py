"""Times whole commands, each in its own process, on small and large generated inputs.

python -m benchmarks.commands [--weights W] [NAME ...]

Each runs twice, from an empty compilation cache, so the first run includes compiling.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import skimage.data

from awr_jax.images.rgb import resize_image, write_rgb
from awr_jax.serialization.weights import DEFAULT_WEIGHTS
from awr_jax.weather.rendering import add_weather
from awr_jax.weather.sampling import WeatherConfig

_RESTORE = "restore --weights {weights} -o {output} "
_TRAIN = "train --config smoke --workdir {output} --config.steps=50 --data "
COMMANDS = {
    "help": "--help",
    "restore/1mp": _RESTORE + "{inputs}/mixed/864x1152.jpg",
    "restore/1mp_rain": _RESTORE + "{inputs}/rain.jpg",
    "restore/20mp": _RESTORE + "{inputs}/drone/0.jpg",
    "restore/folder": _RESTORE + "{inputs}/mixed",
    "restore/video": _RESTORE + "{inputs}/clip.mp4",
    "restore/video_rain": _RESTORE + "{inputs}/rain.mp4",
    "eval": "eval --weights {weights} --data {inputs}/pairs",
    "synth/small": "synth {inputs}/pairs/target -o {output} --weather rain",
    "synth/20mp": "synth {inputs}/drone -o {output} --weather rain",
    "train/small": _TRAIN + "{inputs}/pairs",
    "train/20mp": _TRAIN + "{inputs}/drone",
}
_MIXED_SIZES = [(240, 320), (321, 481), (481, 321), (480, 640), (720, 1280), (864, 1152)]


def write_inputs(directory: Path) -> None:
    """Writes the images and the video that the commands read under `directory`."""

    def write_image(name: str, pixels: np.ndarray) -> None:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_rgb(directory / name, pixels)

    def create_photo(height: int, width: int, shift: int = 0, is_hazy: bool = True) -> np.ndarray:
        """Most photos are hazy, because the network is skipped for a clear one."""
        photo = resize_image(np.roll(skimage.data.astronaut(), shift, 1), height, width)
        return photo // 2 + 100 if is_hazy else photo

    def create_rainy_photo(height: int, width: int, shift: int = 0) -> np.ndarray:
        """Rain needs the network at full resolution, which haze does not."""
        photo, rng = create_photo(height, width, shift, is_hazy=False), np.random.default_rng(shift)
        return add_weather(rng, photo, ("rain",), WeatherConfig(realistic=False)).degraded

    for height, width in _MIXED_SIZES:
        write_image(f"mixed/{height}x{width}.jpg", create_photo(height, width))
    for index in range(3):
        write_image(f"drone/{index}.jpg", create_photo(3648, 5472, 50 * index))
    for index in range(10):
        write_image(f"pairs/target/{index}.png", create_photo(321, 481, 50 * index, is_hazy=False))
        write_image(f"pairs/input/{index}.png", create_photo(321, 481, 50 * index))
    write_image("rain.jpg", create_rainy_photo(864, 1152))
    for name, create_frame in (("clip", create_photo), ("rain", create_rainy_photo)):
        with av.open(directory / f"{name}.mp4", "w") as video:
            stream = video.add_stream("libx264", rate=30, width=640, height=360)
            for index in range(30):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(create_frame(360, 640, index))))
            video.mux(stream.encode())


def time_command(argv: list[str], cache: Path) -> str:
    """Runs `awr` with `argv` and the compilation cache `cache`, and returns its times."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, Path(__file__).parents[1] / "main.py", *argv],
            stdout=log,
            stderr=log,
            env=os.environ
            | {
                "JAX_COMPILATION_CACHE_DIR": str(cache),
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
            },
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"awr {' '.join(argv)} failed:\n{log.read()}")
    return f"{time.perf_counter() - start:6.2f} s ({usage.ru_utime + usage.ru_stime:6.2f} CPU s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(COMMANDS)}")
    parser.add_argument("--weights", default=DEFAULT_WEIGHTS, metavar="W")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMMANDS):
        parser.error(f"unknown NAME: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_inputs(directory)
        for index, name in enumerate(arguments.names or COMMANDS):
            print(f"{name:16}", end="")
            for run in ("first", "second"):
                paths = {"inputs": directory, "output": directory / f"{run}{index}"}
                argv = [
                    argument.format(weights=arguments.weights, **paths)
                    for argument in COMMANDS[name].split()
                ]
                print(
                    f"  {run} {time_command(argv, directory / f'cache{index}')}", end="", flush=True
                )
            print()


if __name__ == "__main__":
    main()
