"""Encodes the texts that synthetic training uses: `python -m awr_jax.priors_export.build_bank`."""

import numpy as np

from awr_jax.priors import bank, instructions
from awr_jax.priors_export.text_encoder import TextEncoder
from awr_jax.storage import write_atomically

_INSTRUCTION_COUNT = 600


def build_bank() -> None:
    """Writes the embeddings of the bank's texts and of the selective instructions."""
    encoder = TextEncoder()
    write_bank_embeddings(encoder)
    write_instruction_embeddings(encoder)


def write_bank_embeddings(encoder: TextEncoder) -> None:
    texts = sorted(
        {text for choices in bank.list_bank_choices().values() for pool in choices for text in pool}
    )
    with write_atomically(bank.EMBEDDINGS_FILE) as partial:
        np.savez_compressed(
            partial,
            format_version=bank.FORMAT_VERSION,
            text_encoder=encoder.name,
            texts=texts,
            embeddings=encoder.encode(texts).astype(np.float16),
        )


def write_instruction_embeddings(encoder: TextEncoder) -> None:
    labels = instructions.generate_instructions(_INSTRUCTION_COUNT)
    with write_atomically(instructions.EMBEDDINGS_FILE) as partial:
        np.savez_compressed(
            partial,
            texts=list(labels),
            labels=[",".join(mixture) for mixture in labels.values()],
            embeddings=encoder.encode(list(labels)).astype(np.float16),
        )


if __name__ == "__main__":
    build_bank()
