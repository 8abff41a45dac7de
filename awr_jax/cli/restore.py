"""`awr restore`: restores images, directories and videos under the same names."""

import argparse
import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from awr_jax.cli import prior_flags
from awr_jax.cli.process_setup import skip_final_garbage_collection, use_compilation_cache
from awr_jax.errors import require
from awr_jax.evaluation.restore_report import FileChange, list_report_files, write_restore_report
from awr_jax.inference.job_runner import JobResult, Options, restore_files
from awr_jax.inference.jobs import plan_jobs
from awr_jax.inference.restorer import Restorer
from awr_jax.inference.temporal_smoothing import DEFAULT_SMOOTHING
from awr_jax.kernels.selection import KERNELS
from awr_jax.serialization.weights import DEFAULT_WEIGHTS
from awr_jax.storage import is_remote, require_writable

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, videos or directories")
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument(
        "--weights",
        default=DEFAULT_WEIGHTS,
        metavar="W",
        help="an export, a work directory or pretrained weights (default: %(default)s)",
    )
    parser.add_argument(
        "--amount",
        type=float,
        default=1.0,
        metavar="X",
        help="blends from the input (0) to the restored result (1, the default)",
    )
    parser.add_argument(
        "--report", metavar="DIR", help="write an HTML page and a CSV table of each file's change"
    )
    parser.add_argument("--tile", type=int, metavar="N", help="tile size; smaller saves memory")
    parser.add_argument(
        "--strength",
        type=float,
        default=1.0,
        metavar="X",
        help="scales WeatherClean's complexity factor (default: 1)",
    )
    parser.add_argument(
        "--kernels", choices=KERNELS, default="xla", help="fused needs a Hopper GPU (default: xla)"
    )
    parser.add_argument(
        "--format", metavar="EXT", help="such as png or jpg for images, or mkv for videos"
    )
    parser.add_argument(
        "--smoothing",
        type=float,
        default=DEFAULT_SMOOTHING,
        metavar="SECONDS",
        help="time constant of the temporal smoothing of videos; 0 is off (default: %(default)s)",
    )
    parser.add_argument(
        "--strip-metadata",
        action="store_true",
        help="remove EXIF, XMP, GPS, georeferencing, and a video's subtitles and data tracks",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that differ")
    prior_flags.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    amount, smoothing = arguments.amount, arguments.smoothing
    require(0 <= amount <= 1, f"--amount must be in [0, 1], got {amount}.")
    require(0 <= smoothing < math.inf, f"--smoothing must be >= 0 seconds, got {smoothing}.")
    for path in (*arguments.paths, arguments.output, arguments.report or ""):
        require(not is_remote(path), f"{path} is remote, and `awr restore` takes only local files.")
    output_directory = Path(arguments.output)
    paths = [Path(path) for path in arguments.paths]
    plan = plan_jobs(paths, output_directory, arguments.format, _is_report_preview)
    if arguments.report:
        # A resumed run updates its report, but replaces no other page without --overwrite.
        can_replace = arguments.overwrite or _has_report(Path(arguments.report))
        require_writable(list_report_files(Path(arguments.report)), can_replace)

    use_compilation_cache()
    skip_final_garbage_collection()
    restorer = Restorer.load(
        arguments.weights,
        tile=arguments.tile,
        strength=arguments.strength,
        kernels=arguments.kernels,
    )
    weights = restorer.weights
    logger.info("Using %s (digest %s)", weights.description, weights.digest[:12])
    options = Options(
        restorer_key=f"{weights.digest} {arguments.tile} {arguments.strength}",
        amount=amount,
        smoothing=smoothing,
        strip_metadata=arguments.strip_metadata,
        overwrite=arguments.overwrite,
    )
    priors = prior_flags.create_prior_resolver(arguments, weights)
    results = restore_files(plan.jobs, output_directory, restorer, priors, options)
    print(format_summary(results, plan.unsupported_files, output_directory))
    if arguments.report:
        changes = [_create_file_change(result, output_directory) for result in results]
        page = write_restore_report(Path(arguments.report), changes, weights.description)
        print(f"Report: {page}")
    return int(any(result.status == "failed" for result in results))


def format_summary(
    results: Sequence[JobResult], unsupported_files: Sequence[Path], output_directory: Path
) -> str:
    """Counts `results` by outcome, and the restored and unchanged files by detected weather."""
    statuses = Counter(result.status for result in results)
    skipped_count = sum(result.is_skipped for result in results)
    written_count = len(results) - skipped_count - statuses["failed"]
    summary = (
        f"Wrote {written_count} file{'' if written_count == 1 else 's'} to {output_directory}."
    )
    if skipped_count:
        summary += f" Skipped {skipped_count} made from the same input, weights and options."
    if unsupported_files:
        suffixes = ", ".join(sorted({file.suffix.lower() for file in unsupported_files}))
        summary += f" Ignored {len(unsupported_files)} in unsupported formats ({suffixes})."
    if statuses["failed"]:
        summary += f" {statuses['failed']} failed: see above."
    summary += f"\n{statuses['restored']} restored, {statuses['unchanged']} unchanged"

    counts = Counter(("+".join(result.weather), result.status) for result in results)
    labels = sorted({label for label, _ in counts if label})
    width = max(map(len, labels), default=0)
    lines = [
        f"  {label:<{width}} {counts[label, 'restored']:>5} restored "
        f"{counts[label, 'unchanged']:>5} unchanged"
        for label in labels
    ]
    return "\n".join([summary + (", by detected weather:" if labels else "."), *lines])


def _create_file_change(result: JobResult, output_directory: Path) -> FileChange:
    return FileChange(
        name=result.job.output.relative_to(output_directory).as_posix(),
        source=result.job.source,
        output=result.job.output,
        status=result.status,
        weather=result.weather,
        mean_change=result.mean_change,
        message=result.message,
    )


def _has_report(directory: Path) -> bool:
    _, table = list_report_files(directory)
    return table.is_file() and b"mean_change" in table.read_bytes().partition(b"\n")[0]


def _is_report_preview(path: Path) -> bool:
    return path.parent.name == "previews" and _has_report(path.parent.parent)
