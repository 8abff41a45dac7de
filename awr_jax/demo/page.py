"""The demo's page, in Gradio."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from awr_jax.demo.handlers import Handlers, JobCancelled, RestoredPhoto
from awr_jax.demo.session import Fields, Session
from awr_jax.errors import UserError
from awr_jax.priors.description import Description
from awr_jax.weather_types import CLEAR, WEATHER_TYPES

_HEADING = (
    "<h1>Remove rain, snow, haze and darkness from a photo</h1>"
    "<p>Your photo stays on the computer that runs this demo.</p>"
)
_UPLOAD_LABEL = "Choose or drop a photo"

Updates = dict[Any, Any]  # New values by component.


def build_page(handlers: Handlers, *, accepts_text: bool, auto_priors: bool = False) -> gr.Blocks:
    """Returns the page. Without `accepts_text`, only the weather steers: it needs no encoder."""
    page = gr.Blocks(title="awr: weather removal", analytics_enabled=False, fill_width=True)
    with page:
        state, perceived = gr.State(Session()), gr.State()
        gr.HTML(_HEADING, elem_id="heading", padding=False)
        with gr.Column(elem_id="layout"):
            with gr.Row(elem_id="source"):
                upload = gr.UploadButton(_UPLOAD_LABEL, elem_id="upload", scale=4, min_width=200)
                clear = gr.Button("Clear", scale=0, min_width=70)
            with gr.Column(elem_id="result"):
                status = gr.HTML(elem_id="status", padding=False)
                comparison = gr.ImageSlider(
                    label="Before and after",
                    format="png",
                    interactive=False,
                    buttons=["fullscreen"],
                    elem_id="comparison",
                )
            with gr.Column(elem_id="controls"):
                download = gr.DownloadButton(
                    "Download at full size", variant="primary", interactive=False
                )
                amount = gr.Slider(0, 1, 1, step=0.05, label="Amount", elem_id="amount")
                with gr.Column(visible=handlers.restorer.weights.text_encoder is not None):
                    with gr.Row():
                        again = gr.Button("Restore again", size="md")
                        describe = gr.Button("Describe the photo", size="md", visible=accepts_text)
                    controls = _build_steering_controls(accepts_text)
        result_components = [status, comparison, download]

        def show_message(message: str, photo: Path | None, css_class: str = "") -> Updates:
            return {
                status: _format_paragraphs([message], [photo] if photo else [], css_class),
                comparison: None,
                download: gr.DownloadButton(value=None, interactive=False),
            }

        def update_controls(old: Fields, new: Fields) -> Updates:
            changes = zip(controls, old, new, strict=True)
            return {control: value for control, previous, value in changes if value != previous}

        def select_photo(session: Session, file: str | None, *values: Any) -> Updates:
            session.start_job()
            session.photo = photo = Path(file) if file else None
            fields = Fields(*values)
            # What the models perceived in the last photo must not steer this one.
            updates = update_controls(fields, session.remove_perceived(fields))
            return updates | show_message(f"Restoring {photo}…" if photo else "", photo)

        def clear_photo(session: Session, *values: Any) -> Updates:
            return select_photo(session, None, *values)

        def restore_photo(session: Session, blend_amount: float, *values: Any) -> Any:
            cancelled, photo = session.start_job(), session.photo
            if photo is None:
                return show_message("Choose a photo to restore.", None)
            try:
                restored = handlers.restore(
                    photo, Fields(*values).to_description(), blend_amount, cancelled
                )
            except JobCancelled:
                return gr.skip()
            except UserError as error:
                return gr.skip() if cancelled.is_set() else show_message(str(error), photo, "error")
            return {
                status: _format_result(photo, restored),
                comparison: restored.previews,
                download: gr.DownloadButton(value=restored.result.job.output, interactive=True),
            }

        def describe_photo(session: Session) -> tuple[Path | None, Description | UserError]:
            photo = session.photo
            try:
                return photo, handlers.describe(photo) if photo else Description()
            except UserError as error:
                return photo, error

        def apply_description(
            session: Session, outcome: tuple[Any, Any], blend_amount: float, *values: Any
        ) -> Any:
            """Runs after `describe_photo`, so that it also keeps what was typed meanwhile."""
            photo, description = outcome
            if photo != session.photo:
                yield gr.skip()
            elif isinstance(description, UserError):
                yield show_message(str(description), photo, "error")
            else:
                fields = session.fill_perceived(Fields(*values), description)
                yield update_controls(Fields(*values), fields) or gr.skip()
                yield restore_photo(session, blend_amount, *fields)

        def bind(trigger: Any, function: Any, inputs: list[Any], **options: Any) -> Any:
            # Events do not queue: `handlers` serializes the work, and a new job cancels the last.
            defaults = {
                "outputs": [*result_components, *controls],
                "api_visibility": "private",
                "concurrency_limit": None,
                "trigger_mode": "multiple",
                "show_progress_on": comparison,
            }
            return trigger(function, [state, *inputs], **defaults | options)

        def bind_describe(trigger: Any) -> None:
            described = bind(trigger, describe_photo, [], outputs=perceived)
            bind(described.success, apply_description, [perceived, amount, *controls])

        uploaded = bind(upload.upload, select_photo, [upload, *controls])
        if auto_priors:
            bind_describe(uploaded.success)
        else:
            bind(uploaded.success, restore_photo, [amount, *controls])
        bind(clear.click, clear_photo, controls)
        bind(again.click, restore_photo, [amount, *controls])
        for trigger in (amount.change, controls[0].input):
            bind(trigger, restore_photo, [amount, *controls], trigger_mode="always_last")
        bind_describe(describe.click)
    return page


def _build_steering_controls(accepts_text: bool) -> list[Any]:
    """Returns a component for each of `Fields`."""
    weather = gr.CheckboxGroup(
        [*WEATHER_TYPES, CLEAR], label="Weather to remove", info="Optional. Tick any mixture."
    )
    text_hints = {
        "Tags": "Separated by commas. The first use of text downloads its models.",
        "Instruction": "For the whole photo.",
        "Local instructions": "One on each line.",
    }
    return [
        weather,
        *(
            gr.Textbox(
                "", label=label, info=hint, lines=1 + (label != "Tags"), visible=accepts_text
            )
            for label, hint in text_hints.items()
        ),
    ]


def _format_result(photo: Path, restored: RestoredPhoto) -> str:
    result = restored.result
    summary = f"{photo} is {result.status}."
    if restored.weather:
        summary += f" Detected weather: {', '.join(restored.weather)}."
    if result.status == "restored":
        summary += f" Mean change: {result.mean_change:.1f} of 255 levels."
    paths = [photo, result.job.output]
    warnings = _format_paragraphs(restored.warnings, paths, "warning")
    return _format_paragraphs([summary], paths) + warnings


def _format_paragraphs(texts: Sequence[str], paths: Sequence[Path], css_class: str = "") -> str:
    """Escapes `texts` as HTML, and shortens each of the temporary `paths` to its file name."""
    markup = ""
    for text in texts:
        for path in paths:
            text = text.replace(str(path), path.name)
        markup += f'<p class="{css_class}" role="status">{html.escape(text)}</p>'
    return markup
