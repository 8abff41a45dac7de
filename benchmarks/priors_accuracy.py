"""Measures each perceiver's accuracy on photos in directories named after their weather type.

python benchmarks/priors_accuracy.py DIR VLM

With `none` as VLM, it measures only the contrastive perceiver.
"""

import collections
import sys

from awr_jax.images.file_search import find_images
from awr_jax.images.rgb import read_rgb, resize_image
from awr_jax.priors_export.extractor import INPUT_SIZE, Extractor
from awr_jax.priors_export.settings import MAX_READ_SIZE, NO_VLM, load_settings
from awr_jax.priors_export.vlm import Vlm
from awr_jax.weather_types import CLEAR, WEATHER_TYPES

OPTION_SETS = (["haze", "rain", "snow"], [*WEATHER_TYPES, CLEAR])


def main(directory: str, vlm_name: str) -> None:
    vlm = None if vlm_name == NO_VLM else Vlm(vlm_name)
    extractor = Extractor(load_settings(vlm=NO_VLM, perceiver="contrastive"))
    results = collections.defaultdict(lambda: collections.defaultdict(list))
    for file in find_images(directory):
        label = file.parent.name
        image = resize_image(read_rgb(file, max_size=MAX_READ_SIZE), INPUT_SIZE, INPUT_SIZE)
        [description] = extractor.describe([image])
        prefix = vlm.encode_images([image]) if vlm else None
        for weather_types in (option_set for option_set in OPTION_SETS if label in option_set):
            predictions = {"contrastive": max(weather_types, key=description.probabilities.get)}
            for definitions in (False, True) if vlm else ():
                settings = load_settings(kinds=weather_types, definitions=definitions)
                options = [row.option for row in settings.weather]
                scores = vlm.score_options(prefix, settings.format_weather_prompt(), options)
                predictions[f"VLM, {definitions=}"] = weather_types[scores.argmax()]
            for method, prediction in predictions.items():
                name = f"{method}, {len(weather_types)} options"
                results[name][label].append(prediction == label)
    for name, by_label in sorted(results.items()):
        print(name, *(f"| {label} {sum(row)}/{len(row)}" for label, row in by_label.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
