"""`awr quickstart`"""

import argparse

import numpy as np
import skimage.data
from etils import epath

from awr_jax.cli.process_setup import use_compilation_cache
from awr_jax.configs.loading import load_config
from awr_jax.datasets.discovery import Dataset, find_dataset
from awr_jax.errors import require
from awr_jax.evaluation.scoring import score_each, summarize_results
from awr_jax.evaluation.tables import format_summary
from awr_jax.images.rgb import read_rgb, write_rgb
from awr_jax.inference.restorer import Restorer
from awr_jax.input_pipeline.sources import prepare_data
from awr_jax.serialization.export import export_weights
from awr_jax.serialization.weights import load_weights
from awr_jax.storage import write_json
from awr_jax.training.loop import train
from awr_jax.weather.dataset_writer import write_paired_set

# Sample photos of scikit-image.
_TRAINING_PHOTOS = ("astronaut.png", "motorcycle_left.png", "rocket.jpg", "ihc.png", "camera.png")
_TEST_PHOTOS = ("chelsea.png", "coffee.png")
_COMPARISON_IMAGE = "before_after.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", default="quickstart", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    use_compilation_cache()
    output_directory, photo_directory = (
        epath.Path(arguments.output),
        epath.Path(skimage.data.data_dir),
    )
    existing = [
        name
        for name in ("test", "export", "scores.json", _COMPARISON_IMAGE)
        if (output_directory / name).exists()
    ]
    require(
        arguments.overwrite or not existing,
        f"{output_directory} already contains {', '.join(existing)}. Pass --overwrite.",
    )
    config = load_config("quickstart", arguments.overrides)

    print("1/4 Training on synthetic weather over five photos", flush=True)
    dataset = Dataset(
        (),
        tuple(photo_directory / name for name in _TRAINING_PHOTOS),
        "scikit-image's sample photos",
    )
    train(config, prepare_data(config.data, [dataset]), output_directory / "run")

    print("2/4 Exporting", flush=True)
    export_weights(
        load_weights(output_directory / "run"), output_directory / "export", overwrite=True
    )
    restorer = Restorer.load(output_directory / "export")

    print("3/4 Scoring on two other photos", flush=True)
    test_photos = {photo_directory / name: epath.Path(name).stem for name in _TEST_PHOTOS}
    write_paired_set(
        test_photos,
        output_directory / "test",
        config.data.weather.kinds,
        realistic=False,
        overwrite=True,
    )
    pairs = find_dataset(output_directory / "test", "test").pairs
    [results] = score_each(pairs, [lambda _, image: restorer(image)])
    summary = summarize_results(results, priors="none")
    write_json(output_directory / "scores.json", summary)
    print(format_summary(summary))

    print("4/4 Restoring", flush=True)
    inputs = [read_rgb(pair.input) for pair in pairs if "coffee" in pair.name]
    rows = [np.hstack(inputs), np.hstack([restorer(image) for image in inputs])]
    write_rgb(output_directory / _COMPARISON_IMAGE, np.vstack(rows))
    gain = summary["restored"]["psnr"] - summary["input"]["psnr"]
    print(f"Gained {gain:.1f} dB. Before and after: {output_directory / _COMPARISON_IMAGE}")
