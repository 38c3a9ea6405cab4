"""What the page's controls do. Each job is a command line, which the studio runs."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path
from diffusion_core.sampling import Cancelled

from ..pipeline.dalle2 import DALLE2
from . import views
from .controls import Controls, gr
from .forms import Form, Values, forms, texts
from .job import WORKER, Job
from .studio import Command, Studio
from .views import pieces

_HISTORY_PAGE, _CANVAS_SIDE, _SECONDS_BETWEEN_REPORTS = 48, 512, 5
_PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
_AT_ONCE = _PRIVATE | {"queue": False}
_IN_TURN: dict[str, Any] = {"concurrency_id": "model", "concurrency_limit": 1}


class Page:
    """`served` is the one folder whose files the server hands out."""

    def __init__(self, studio: Studio, served: Path) -> None:
        self.studio, self.served = studio, served
        self._jobs: dict[str, Job] = {}  # By the visitor's session.
        with gr.Blocks(title="DALL-E 2 studio", analytics_enabled=False) as self.blocks:
            self.ui = ui = Controls(has_run=studio.run is not None, takes_text=studio.takes_text)
            self._shown = gr.State(_HISTORY_PAGE)
            self._choice = [
                ui.panel,
                ui.chosen,
                ui.chosen_file,
                ui.details,
                ui.download,
                ui.source,
                ui.filling,
                ui.canvas,
            ]
            jobs = [self._job(form) for form in forms(ui, studio.history)]
            ui.stop.click(self._stop, None, ui.status, cancels=jobs, **_AT_ONCE)
            self._connect_choosing()
            self.blocks.load(self._abilities, None, list(self._abilities()), **_AT_ONCE)
            if studio.run:
                self._connect_run(studio.run)
            gr.api(self.generate, api_name="generate", **_IN_TURN)

    def generate(
        self, prompt: str = "", num: int = 1, seed: int | None = None, negative: str = "",
        guidance: float | None = None, steps: int | None = None,
    ) -> list[gr.FileData]:  # fmt: skip
        """Generates images, as `dalle2-train generate` does with the same options."""
        flags = {"num": num, "seed": seed, "negative": negative, "guidance": guidance, "steps": steps}
        try:
            outcome = WORKER.submit(self.studio.generate, Command("generate", texts(prompt), flags)).result()
        except InputError as error:
            raise gr.Error(str(error), print_exception=False) from None
        files = map(self._serve, outcome.images)
        return [
            gr.FileData(path=x, url=f"/gradio_api/file={quote(x)}", orig_name=Path(x).name) for x in files
        ]

    def _job(self, form: Form) -> Any:
        ui = self.ui

        def run(values: Values, request: gr.Request) -> Iterator[Values]:
            job = None
            try:
                job = self._jobs[request.session_hash] = Job(self.studio, form.command(values))
                while job.is_running():
                    yield {ui.status: pieces.progress(job)}
                images, notices = job.future.result()
            except (InputError, OSError) as error:
                yield self._mistake(error)
            except Cancelled:
                yield {ui.status: pieces.messages(["Stopped."], "")}
            else:
                done = {
                    ui.status: pieces.messages(notices, "notice"),
                    ui.results: list(map(self._serve, images)),
                }
                yield done | self._history(values[self._shown]) | self._choose(images[0])
            finally:
                if job:  # Its visitor may have left.
                    job.stopped = True
                    self._jobs.pop(request.session_hash, None)

        inputs = {ui.count, ui.seed, ui.chosen_file, self._shown, *ui.options.values(), *form.inputs}
        outputs = [ui.status, ui.results, ui.history, ui.more, *self._choice]
        waiting = pieces.messages(["Waiting for the model."], "")
        queued = gr.on(form.triggers, lambda: waiting, None, ui.status, **_AT_ONCE)
        queued.then(None, js=_reveal("status"))
        return queued.then(run, inputs, outputs, **_PRIVATE, **_IN_TURN)

    def _stop(self, request: gr.Request) -> str:
        if job := self._jobs.pop(request.session_hash, None):
            job.stopped = True
        return pieces.messages(["Stopped."], "")

    def _connect_choosing(self) -> None:
        ui, history = self.ui, self.studio.history

        def choose(find: Callable[[], Path]) -> Values:
            try:
                return {ui.status: ""} | self._choose(find())
            except (InputError, OSError) as error:
                return self._mistake(error)

        def select(event: gr.SelectData) -> Values:
            return choose(lambda: history.find(Path(event.value["image"]["path"]).name))

        def upload(file: str) -> Values:
            channels = self.studio.model.decoder.config.channels if self.studio.model else 3
            return choose(lambda: history.upload(Path(file), channels))

        def older(shown: int) -> Values:
            return {self._shown: shown + _HISTORY_PAGE} | self._history(shown + _HISTORY_PAGE)

        outputs = [ui.status, *self._choice]
        gr.on([ui.results.select, ui.history.select], select, None, outputs, **_AT_ONCE).then(
            None, js=_reveal("chosen")
        )
        ui.upload.upload(upload, ui.upload, outputs, **_AT_ONCE).then(None, js=_reveal("chosen"))
        ui.set_start.click(
            lambda name: (name, self._serve(history.find(name))),
            ui.chosen_file,
            [ui.start_file, ui.start],
            **_AT_ONCE,
        )
        ui.inpaint_tab.select(
            lambda name: _canvas(history.find(name)), ui.chosen_file, ui.canvas, **_AT_ONCE
        )  # Hidden, it takes no image.
        for example in ui.examples:
            example.click(None, example, ui.prompt, js="text => text")
        ui.more.click(older, self._shown, [self._shown, ui.history, ui.more], **_AT_ONCE)
        self.blocks.load(self._history, self._shown, [ui.history, ui.more], **_AT_ONCE)

    def _connect_run(self, run: Path) -> None:
        ui, seen = self.ui, gr.State()

        def report(last: float | None) -> Any:
            changed = views.last_change(run)
            return gr.skip() if changed == last else (changed, views.training(run))

        def reload() -> Values:
            try:
                WORKER.submit(self.studio.load_newest).result()
            except (InputError, OSError) as error:
                return {ui.reloaded: pieces.messages([str(error)], "mistake")}
            loaded = " and ".join(self.studio.checkpoints) or "the finished model"
            return {ui.reloaded: pieces.messages([f"Loaded {loaded}."], "")} | self._abilities()

        gr.on(
            [self.blocks.load, gr.Timer(_SECONDS_BETWEEN_REPORTS).tick],
            report,
            seen,
            [seen, ui.training],
            **_AT_ONCE,
        )
        ui.reload.click(reload, None, [ui.reloaded, *self._abilities()], **_PRIVATE, **_IN_TURN)

    def _abilities(self) -> Values:
        """The model's name and defaults. Controls that it has no use for are hidden."""
        ui, model, reads = self.ui, self.studio.model, self.studio.takes_text
        shown = dict.fromkeys((ui.prompt, ui.negative, ui.edit_tab, ui.filling), reads)
        shown[ui.upscale] = model is not None and len(model.decoder.stages) > 1
        updates = {control: gr.update(visible=visible) for control, visible in shown.items()}
        for name, default in _defaults(model).items():
            updates[ui.options[name]] = gr.update(placeholder=default, visible=reads or name == "steps")
        for index, button in enumerate(ui.examples):
            example = self.studio.examples[index : index + 1]
            updates[button] = gr.update(value="".join(example), visible=bool(example))
        return updates | {ui.header: pieces.header(Path(self.studio.name).resolve().name, _facts(model))}

    def _choose(self, image: Path) -> Values:
        history, file = self.studio.history, self._serve(image)
        prompt, details = history.settings(image).get("prompt", ""), views.details(history, image)
        values = gr.update(visible=True), file, image.name, details, file, prompt, prompt, _canvas(image)
        return dict(zip(self._choice, values, strict=True))

    def _history(self, count: int) -> Values:
        images = self.studio.history.images()
        return {
            self.ui.history: list(map(self._serve, images[:count])),
            self.ui.more: gr.update(visible=len(images) > count),
        }

    def _mistake(self, error: Exception) -> Values:
        return {self.ui.status: pieces.messages([str(error)], "mistake")}

    def _serve(self, image: Path) -> str:
        # A name comes again if the user has deleted the newest images.
        copy = self.served / str(image.stat().st_mtime_ns) / image.name
        if not copy.exists():
            with atomic_path(copy) as draft:
                shutil.copyfile(image, draft)
        return str(copy)


def _canvas(image: Path) -> Image.Image:
    """At a size that suits the brush."""
    with Image.open(image) as opened:
        zoom = _CANVAS_SIDE / max(opened.size)
        size = max(round(opened.width * zoom), 1), max(round(opened.height * zoom), 1)
        return opened.resize(size, Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.BICUBIC)


def _reveal(name: str) -> str:
    """On a small screen, what a click changes may lie out of sight."""
    return f"() => document.getElementById('{name}')?.scrollIntoView({{behavior: 'smooth', block: 'center'}})"


def _facts(model: DALLE2 | None) -> str:
    if model is None:
        return "This run has not saved a Unet yet. Follow it under The run, and load its checkpoint there."
    height, width = model.decoder.config.stages[-1].size
    facts = f"Images of {width} by {height} pixels"
    if model.decoder.config.unconditional:
        return f"{facts}. This model was trained without captions, so it takes no prompt."
    return (
        f"{facts}."
        if model.prior
        else f"{facts}. This model has no prior, so it can only go on from an image."
    )


def _defaults(model: DALLE2 | None) -> dict[str, str]:
    names = "guidance", "prior-guidance", "guidance-rescale", "steps", "prior-steps"
    if model is None:
        return dict.fromkeys(names, "")
    config, prior = model.config, model.prior and model.prior.config
    steps = model.decoder.stages[0].steps(None), prior and (prior.sample_timesteps or prior.timesteps)
    values = config.cond_scale, config.prior_cond_scale, config.guidance_rescale, *steps
    return {name: "" if value is None else str(value) for name, value in zip(names, values, strict=True)}
