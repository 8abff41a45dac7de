"""Each input has two targets, and only the prior selects between them."""

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from awr_jax.cli import main
from awr_jax.images.rgb import write_rgb
from awr_jax.inference.restorer import Restorer
from awr_jax.priors.bank import load_bank
from awr_jax.priors.description import Description
from awr_jax.priors.record import Key, Record, serialize_record
from awr_jax.priors.store import FORMAT_VERSION, MANIFEST, hash_manifest
from awr_jax.priors.tfrecord import frame_record
from awr_jax.storage import hash_file, write_bytes, write_json

SKY = "Brighten the dark sky gently and keep it free of noise."
GROUND = "Brighten the road and the ground."
GENTLY = "make it lighter without blowing out the lamps"
# Each choice is a description, and how much it brightens the sky and the ground.
TASKS = {
    "global": [
        (Description("lowlight", instruction="brighten it"), (50, 50)),
        (Description("lowlight", instruction=GENTLY), (15, 15)),
    ],
    "local": [
        (Description("lowlight", local_instructions=(SKY, "the car is fine")), (50, 0)),
        (Description("lowlight", local_instructions=(GROUND, "the car is fine")), (0, 50)),
    ],
}


def encode_prior(description):
    return description.encode(load_bank().embeddings.__getitem__, load_bank().width)


def create_scene(seed, gains=(0, 0)):
    """Returns a noisy image that is blue above a random horizon and brown below it."""
    rng = np.random.default_rng(seed)
    sky = np.arange(16)[:, None, None] < rng.integers(4, 13)
    colors = np.where(sky, np.add((40, 70, 150), gains[0]), np.add((110, 80, 40), gains[1]))
    return (colors + rng.integers(-15, 16, (16, 16, 3))).astype(np.uint8)


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    directory, choices = tmp_path_factory.mktemp(request.param), TASKS[request.param]
    settings = {"text_encoder": load_bank().text_encoder}
    manifest = {"format_version": FORMAT_VERSION, "width": load_bank().width, "settings": settings}
    write_json(directory / "priors" / MANIFEST, manifest)
    (directory / "pairs" / "input").mkdir(parents=True)
    for seed, choice in np.ndindex(8, 2):
        (description, gains), name = choices[choice], f"{seed}{choice}"
        # A comment gives the same pixels a different file hash, and so a separate record.
        comment, file = PngImagePlugin.PngInfo(), directory / "pairs" / "input" / f"{name}.png"
        comment.add_text("Comment", name)
        Image.fromarray(create_scene(seed)).save(file, pnginfo=comment)
        write_rgb(directory / "pairs" / "target" / file.name, create_scene(seed, gains))
        record = Record(
            Key(hash_file(file), ""),
            name,
            hash_manifest(manifest),
            description,
            encode_prior(description),
        )
        write_bytes(
            directory / "priors" / f"priors-{name}.tfrecord", frame_record(serialize_record(record))
        )
    overrides = {
        "steps": 300,
        "log_every": 100,
        "checkpoint_every": 300,
        "optimizer.learning_rate": 5e-3,
        # Without a low ceiling at first, the PSNR loss can settle on one target for both priors.
        "loss.psnr_ceiling": 45.0,
        "loss.psnr_ramp": 30.0,
        "data.crop": 16,
        "data.prior_dropout": 0,
        "data.validation_share": 0,
    }
    paths = {"data": "pairs", "priors": "priors", "workdir": "run"}
    flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    flags += [f"--{flag}={directory / name}" for flag, name in paths.items()]
    assert main(["train", "--config", "smoke", *flags]) == 0
    return Restorer.load(directory / "run"), choices


def test_matching_prior_outscores_the_other_on_new_scenes(trained):
    restorer, choices = trained
    scores = np.zeros((4, 2, 2))
    for seed, prior_index, target_index in np.ndindex(scores.shape):
        restored = restorer(create_scene(100 + seed), prior=encode_prior(choices[prior_index][0]))
        error = np.mean(
            (restored - create_scene(100 + seed, choices[target_index][1]).astype(float)) ** 2
        )
        scores[seed, prior_index, target_index] = 10 * np.log10(
            255**2 / max(error, 0.065)
        )  # At most 60 dB.
    matching, swapped = scores.mean(0).diagonal(), scores.mean(0)[::-1].diagonal()
    print(f"PSNR with the matching prior {matching.mean():.1f}, swapped {swapped.mean():.1f}")
    assert (matching >= swapped + 3).all()


def test_masked_prior_values_do_not_affect_the_output(trained):
    restorer, choices = trained
    prior, image = encode_prior(choices[0][0]), (create_scene(0) / 255).astype(np.float32)
    corrupted = prior._replace(
        tags=np.full_like(prior.tags, np.nan),
        local=np.where(prior.local_mask[:, None], prior.local, np.float32(1e6)),
    )
    np.testing.assert_array_equal(restorer(image, prior=corrupted), restorer(image, prior=prior))
