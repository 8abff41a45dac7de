"""The file names, keys and format versions of exports and work directories."""

# An export. Version 2 adds hashes, and stores `params` in the layout of Orbax's stable API.
EXPORT_VERSION = 2
EXPORT_MANIFEST = "weights.json"
EXPORT_PARAMS = "params"
EXPORT_PRIORS = "priors.npz"
EXPORT_CLASSIFIER = "classifier.safetensors"
EXPORT_STABLEHLO = "restore.stablehlo"
EXPORT_ONNX = "model.onnx"
EXPORT_MODEL_CARD = "README.md"

# A work directory.
RUN_VERSION = 1
RUN_MANIFEST = "run.json"
CHECKPOINTS = "checkpoints"
DAMAGED_CHECKPOINTS = "damaged_checkpoints"
METRICS_LOG = "metrics.jsonl"
HASHES_LOG = "hashes.jsonl"
TENSORBOARD = "tensorboard"
DATA_INDEX = "data_index.jsonl"
DATA_INDEX_VERSION = 1
PROFILE = "profile"
RUN_LOCK = ".lock"
RUN_LEASES = ".leases"  # The lock on storage without `flock`.

# The items of a checkpoint.
CHECKPOINT_PARAMS = "params"
CHECKPOINT_EMA = "ema"
CHECKPOINT_PROGRESS = "progress"
CHECKPOINT_HASHES = "hashes"  # A key of its custom metadata.
CHECKPOINT_SCORES = "metrics/metrics"  # Orbax's API reads it only by opening every checkpoint.
BEST_CHECKPOINT_METRIC = "psnr"
