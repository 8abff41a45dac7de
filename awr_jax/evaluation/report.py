"""The report of `awr eval`: one self-contained page with scores, plots and sliders."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from awr_jax.datasets.pairs import Pair, read_pair
from awr_jax.evaluation.page import Picture, encode_preview, write_page
from awr_jax.evaluation.plot import Decibels, build_gain_plots
from awr_jax.evaluation.runs import Method, Run, group_seeds
from awr_jax.evaluation.scoring import Result, average_scores, iterate_restorations
from awr_jax.evaluation.tables import (
    SCORE_FORMATS,
    Table,
    build_difference_tables,
    build_score_table,
    format_score,
    list_warnings,
)
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.priors.description import Description
from awr_jax.priors.record import Key
from awr_jax.storage import hash_file

_PREVIEW_SIZE = 1280
_EXAMPLES_PER_RANK = 3
_MAX_UNRANKED_EXAMPLES = 24


class Example(NamedTuple):
    pair: Pair
    pictures: list[Picture]  # The slider initially shows the first `pane_count`.
    pane_count: int
    description: Description | None


def write_report(
    path: epath.PathLike, results: Mapping[Run, Sequence[Result]], summary: Mapping[str, Any]
) -> None:
    """Writes the page for `results` to `path`. `summary` is the content of `awr eval --json`."""
    methods = group_seeds(list(results))
    means = {method.name: _average_seeds(method, results) for method in methods}
    pairs = [result.pair for result in means[methods[0].name]]
    if "psnr" in summary["input"]:
        inputs = np.array([result.input["psnr"] for result in means[methods[0].name]])
        gains = {
            name: np.array([result.restored["psnr"] for result in method_results]) - inputs
            for name, method_results in means.items()
        }
        plots = build_gain_plots(pairs, inputs, gains)
        selection = select_ranked_examples(gains[methods[0].name])
        selection_note = f"Ranked by the gain of {methods[0].name}."
    else:  # NIQE is too weak a measure of one image to call it the best or the worst.
        plots = []
        selection, selection_note = _select_spaced_examples(len(pairs))
    sections = {
        title: [
            _build_example(pairs[index], methods, {run: results[run][index] for run in results})
            for index in indices
        ]
        for title, indices in selection.items()
    }
    _write_sections(
        path,
        summary["data"],
        methods,
        sections,
        introduction=f"{len(pairs)} images. Protocol: {summary['protocol']}.",
        selection_note=selection_note,
        warnings=list_warnings(summary),
        tables=[build_score_table(summary), *build_difference_tables(summary)],
        plots=plots,
        image_table=_build_image_table(means),
    )


def write_gallery(
    path: epath.PathLike, dataset_names: Sequence[str], runs: Sequence[Run], photos: Sequence[Pair]
) -> None:
    """Writes a page with only the sliders, for `photos` that no metric can score."""
    methods = group_seeds(runs)
    selection, selection_note = _select_spaced_examples(len(photos))
    sections = {
        title: [_build_example(photos[index], methods, {}) for index in indices]
        for title, indices in selection.items()
    }
    _write_sections(
        path,
        dataset_names,
        methods,
        sections,
        introduction=f"{len(photos)} images. They have no targets, and are too small for NIQE.",
        selection_note=selection_note,
        warnings=[],
        tables=[],
        plots=[],
        image_table=None,
    )


def select_ranked_examples(gains: Decibels) -> dict[str, list[int]]:
    """Returns the indices of the largest, median and smallest `gains`, without repeats."""
    ranked = np.argsort(-gains, kind="stable").tolist()
    count = min(_EXAMPLES_PER_RANK, len(ranked) // 3)
    if not count:
        return {"Before and after": ranked}
    middle = (len(ranked) - count) // 2
    return {
        "Best": ranked[:count],
        "Typical": ranked[middle : middle + count],
        "Worst": ranked[::-1][:count],
    }


def _select_spaced_examples(image_count: int) -> tuple[dict[str, list[int]], str]:
    """Returns evenly spaced indices, and a sentence about them if they omit any image."""
    count = min(image_count, _MAX_UNRANKED_EXAMPLES)
    indices = np.linspace(0, image_count - 1, count).round().astype(int).tolist()
    note = f"{count} images, evenly spaced by name." if count < image_count else ""
    return {"Before and after": indices}, note


def _average_seeds(method: Method, results: Mapping[Run, Sequence[Result]]) -> list[Result]:
    return [
        seeds[0]._replace(restored=average_scores([result.restored for result in seeds]))
        for seeds in zip(*(results[run] for run in method.runs), strict=True)
    ]


def _build_image_table(results_by_method: Mapping[str, Sequence[Result]]) -> Table:
    """Returns a row for each image and method. The first score also has its input and change."""
    images = list(zip(*results_by_method.values(), strict=True))
    score_names = list(images[0][0].input)
    primary, titles = score_names[0], [SCORE_FORMATS[name].title for name in score_names]
    rows = [
        [
            result.pair.name,
            method_name,
            result.pair.weather or "",
            format_score(result.input[primary], primary),
            format_score(result.restored[primary] - result.input[primary], primary, "+"),
            *(format_score(result.restored[name], name) for name in score_names),
        ]
        for image_results in images
        for method_name, result in zip(results_by_method, image_results, strict=True)
    ]
    header = ["image", "method", "weather", f"input {titles[0]}", "change", *titles]
    if len(results_by_method) > 1:
        return Table("All images", 3, header, rows)
    header, *rows = ([row[0], *row[2:]] for row in (header, *rows))
    return Table("All images", 2, header, rows)


def _build_example(pair: Pair, methods: Sequence[Method], results: Mapping[Run, Result]) -> Example:
    """Restores `pair` again, which avoids keeping every output until the ranking is known."""
    runs = [method.runs[0] for method in methods]
    input_scores = results[runs[0]].input if results else {}
    degraded, *target = read_pair(pair) if "psnr" in input_scores else [read_rgb(pair.input)]
    outputs = iterate_restorations(pair, degraded, [run.restore for run in runs])
    restored = [
        _embed_picture(run.name, image, results[run].restored if results else {})
        for run, image in zip(runs, outputs, strict=True)
    ]
    visible = [
        _embed_picture("input", degraded, input_scores),
        restored[0],
        *(_embed_picture("target", image, {}) for image in target),
    ]
    store = next((run.store for run in runs if run.store), None)
    description = store.read(Key(hash_file(pair.input), "")).description if store else None
    return Example(pair, visible + restored[1:], len(visible), description)


def _embed_picture(name: str, pixels: Rgb, scores: Mapping[str, float]) -> Picture:
    if "psnr" in scores:
        name += f": {scores['psnr']:.2f} dB"
    elif "niqe" in scores:
        name += f": NIQE {scores['niqe']:.2f}"
    content = base64.b64encode(encode_preview(pixels, _PREVIEW_SIZE)).decode()
    return Picture(name, f"data:image/jpeg;base64,{content}")


def _write_sections(
    path: epath.PathLike,
    dataset_names: Sequence[str],
    methods: Sequence[Method],
    sections: Mapping[str, Sequence[Example]],
    **context: Any,
) -> None:
    names = [example.pair.name for examples in sections.values() for example in examples]
    write_page(
        path,
        "report.html",
        # Two components identify a data set such as Rain100H/test, and keep the title short.
        dataset=", ".join("/".join(PurePath(name).parts[-2:]) or name for name in dataset_names),
        methods=methods,
        sections=sections,
        anchors={name: f"example-{index}" for index, name in enumerate(names)},
        preview_size=_PREVIEW_SIZE,
        **context,
    )
