"""Times the prior export against one `generate` call per prompt, on the same loaded models.

python benchmarks/priors_speed.py DIR VLM

The export's time covers all of Algorithm 2. The baseline's covers only its VLM calls.
"""

import sys
import time

from awr_jax.images.file_search import find_images
from awr_jax.images.rgb import Rgb, read_rgb, resize_image
from awr_jax.priors_export.extractor import INPUT_SIZE, Extractor
from awr_jax.priors_export.settings import MAX_READ_SIZE, load_settings
from awr_jax.priors_export.vlm import Vlm

BATCH_SIZE = 4


def generate_answer(vlm: Vlm, image: Rgb, prompt: str, max_new_tokens: int) -> str:
    image = resize_image(image, INPUT_SIZE, INPUT_SIZE)
    inputs = vlm.processor(text=vlm.format_chat(prompt), images=[image], return_tensors="pt")
    inputs = inputs.to(vlm.model.device, vlm.model.dtype)
    tokens = vlm.model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)
    answer = vlm.processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return " ".join(answer.split())


def main(directory: str, vlm_name: str) -> None:
    settings = load_settings(vlm=vlm_name)
    extractor = Extractor(settings)
    files = find_images(directory)[:BATCH_SIZE]
    images = [read_rgb(file, max_size=MAX_READ_SIZE) for file in files]
    extractor.describe(images[:1])  # Warms up the models, and encodes the vocabulary.

    start_times = time.perf_counter(), time.process_time()
    descriptions = extractor.describe(images)
    for description in descriptions:
        extractor.encoder.prior(description)
    middle_times = time.perf_counter(), time.process_time()
    matches = []
    for image, description in zip(images, descriptions, strict=True):
        generate_answer(extractor.vlm, image, settings.format_weather_prompt(), 4)
        prompts = settings.format_instruction_prompts(description.weather, description.tags)
        answers = (description.instruction, *description.local_instructions)
        for prompt, actual in zip(prompts, answers, strict=True):
            expected = generate_answer(extractor.vlm, image, prompt, settings.max_new_tokens)
            matches.append(actual == expected)
    end_times = time.perf_counter(), time.process_time()

    for clock, start, middle, end in zip(
        ("Wall", "CPU"), start_times, middle_times, end_times, strict=True
    ):
        export, baseline = (middle - start) / len(images), (end - middle) / len(images)
        print(f"{clock} seconds per image: {export:.1f} against {baseline:.1f}")
    print(f"{sum(matches)} of {len(matches)} instructions are identical.")


if __name__ == "__main__":
    main(*sys.argv[1:])
