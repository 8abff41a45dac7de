"""Formats scores as text tables, for both the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from awr_jax.errors import format_item_list


class ScoreFormat(NamedTuple):
    title: str
    decimals: int


SCORE_FORMATS = {
    "psnr": ScoreFormat("PSNR", 2),
    "ssim": ScoreFormat("SSIM", 4),
    "psnr_y": ScoreFormat("Y-PSNR", 2),
    "ssim_y": ScoreFormat("Y-SSIM", 4),
    "lpips": ScoreFormat("LPIPS", 4),
    "niqe": ScoreFormat("NIQE", 2),
}


class Table(NamedTuple):
    title: str
    text_column_count: int  # The leading columns hold text, and the others hold numbers.
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        alignments = ("<" * self.text_column_count).ljust(len(widths), ">")
        aligned = ("  ".join(map("{:{}{}}".format, line, alignments, widths)) for line in lines)
        return "\n".join([self.title, *aligned, ""])


def format_score(value: float, score_name: str, sign: str = "") -> str:
    return f"{value:{sign}.{SCORE_FORMATS[score_name].decimals}f}"


def build_score_table(summary: Mapping[str, Any]) -> Table:
    """Tabulates the inputs and restorations in `summary`, over all images and by weather type."""
    methods, score_names = summary.get("methods", []), list(summary["input"])
    rows = []
    for weather, group in _select_groups(summary, summary).items():
        lines = [("input", _format_scores(group["input"]))]
        lines += [
            (method["name"], _format_means(_select_groups(method, summary)[weather], score_names))
            for method in methods
        ] or [("restored", _format_scores(group["restored"]))]
        rows += [[weather, name, str(group["count"]), *cells] for name, cells in lines]
    has_seeds = any(len(method["runs"]) > 1 for method in methods)
    title = "Scores, as mean ± SD over seeds" if has_seeds else "Scores"
    titles = [SCORE_FORMATS[name].title for name in score_names]
    return Table(title, 2, ["weather", "", "images", *titles], rows)


def build_difference_tables(summary: Mapping[str, Any]) -> list[Table]:
    """Tabulates each method in `summary` minus the first, for each score except those on Y."""
    if len(summary.get("methods", [])) < 2:
        return []
    reference, *methods = summary["methods"]
    return [
        Table(
            f"Difference in {SCORE_FORMATS[name].title} from {reference['name']}, "
            "with 95% intervals",
            2,
            ["weather", "", "difference", "paired over images", "over seeds"],
            [
                [
                    weather,
                    method["name"],
                    *_format_difference(_select_groups(method, summary)[weather][name], name),
                ]
                for weather in _select_groups(summary, summary)
                for method in methods
            ],
        )
        for name in summary["input"]
        if not name.endswith("_y")
    ]


def build_detection_table(summary: Mapping[str, Any]) -> Table:
    titles = {"precision": "P", "recall": "R", "map_50": "mAP@0.5", "map_50_95": "mAP@0.5:0.95"}
    rows = [
        [weather, scores["name"], str(group["count"]), str(group["boxes"])]
        + ["-" if scores[name] is None else f"{scores[name]:.3f}" for name in titles]
        for weather, group in _select_groups(summary, summary).items()
        for scores in group["scores"]
    ]
    return Table("Detection", 2, ["weather", "", "images", "boxes", *titles.values()], rows)


def format_summary(summary: Mapping[str, Any]) -> str:
    """Returns the text that `awr eval` prints for `summary`."""
    lines = [
        str(table) for table in (build_score_table(summary), *build_difference_tables(summary))
    ]
    runs = summary.get("runs", [summary])
    for key in ("priors", "inference"):
        names_by_value: dict[str, list[str]] = {}
        for run in filter(lambda run: key in run, runs):
            names_by_value.setdefault(run[key], []).append(run.get("name", ""))
        for value, names in names_by_value.items():
            subject = f" of {', '.join(names)}" if len(names_by_value) > 1 else ""
            lines.append(f"{key.capitalize()}{subject}: {value}")
    return "\n".join([*lines, f"Protocol: {summary['protocol']}", *list_warnings(summary)])


def list_warnings(summary: Mapping[str, Any]) -> list[str]:
    """Returns warnings about the images in `summary` that were trained on or skipped."""
    names_by_images: dict[tuple[str, ...], list[str]] = {}
    for run in summary.get("runs", [summary]):
        if run.get("trained_on"):
            names_by_images.setdefault(tuple(run["trained_on"]), []).append(run["name"])
    warnings = [
        f"Warning: {', '.join(names)} trained on {len(images)} of the {summary['count']} scored "
        f"images, so the scores are optimistic:{format_item_list(images)}"
        for images, names in names_by_images.items()
    ]
    if skipped := summary.get("skipped"):
        warnings.append(
            f"Warning: skipped {len(skipped)} too small for NIQE:{format_item_list(skipped)}"
        )
    return warnings


def _select_groups(scores: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `scores` for "all", and for each weather type that does not cover every image."""
    return {"all": scores} | {
        weather_type: scores["by_weather"][weather_type]
        for weather_type, group in summary["by_weather"].items()
        if group["count"] < summary["count"]
    }


def _format_scores(scores: Mapping[str, float]) -> list[str]:
    return [format_score(value, name) for name, value in scores.items()]


def _format_means(statistics: Mapping[str, Any], score_names: Sequence[str]) -> list[str]:
    return [
        " ± ".join(
            format_score(statistics[name][key], name)
            for key in ("mean", "sd")
            if statistics[name][key] is not None
        )
        for name in score_names
    ]


def _format_difference(statistics: Mapping[str, Any], score_name: str) -> list[str]:
    def format_interval(interval: Sequence[float] | None) -> str:
        return " to ".join(format_score(bound, score_name, "+") for bound in interval or ()) or "-"

    intervals = statistics["interval_over_images"], statistics["interval_over_seeds"]
    return [
        format_score(statistics["difference"], score_name, "+"),
        *map(format_interval, intervals),
    ]
