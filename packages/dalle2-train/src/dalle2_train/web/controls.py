"""The page's controls, and where they stand. `forms.py` and `page.py` say what they do."""

from typing import Any, get_args

from diffusion_core.errors import import_extra
from diffusion_core.options import SamplerName

from ..pipeline.config import EDIT_STRENGTH, INTERPOLATION_FRAMES
from .studio import EXAMPLES, MOST_IMAGES

gr: Any = import_extra("gradio", "dalle2-train", "web")

# Typed as on the command line, which then judges them. A blank one takes the model's default.
OPTIONS = {
    "guidance": "Guidance",
    "steps": "Steps",
    "prior-guidance": "Prior's guidance",
    "prior-steps": "Prior's steps",
    "guidance-rescale": "Guidance rescale",
}
_PLAIN: dict[str, Any] = {"interactive": False, "buttons": [], "show_label": False}


def _line(label: str, **more: Any) -> Any:
    return gr.Textbox(label=label, max_lines=1, min_width=120, **more)


class Controls:
    """Make it inside `gr.Blocks`."""

    def __init__(self, has_run: bool, takes_text: bool) -> None:
        self.header = gr.HTML()
        # Not gr.State, which a job would read only when its turn has come.
        self.chosen_file, self.start_file = gr.Textbox(visible=False), gr.Textbox(visible=False)
        with gr.Tab("Studio"):
            with gr.Row():
                with gr.Column(scale=2, min_width=300):
                    self._drawing()
                with gr.Column(scale=3, min_width=300):
                    self.status = gr.HTML(elem_id="status")
                    self.results = gr.Gallery(columns=4, allow_preview=False, elem_id="results", **_PLAIN)
                    with gr.Column(visible=False) as self.panel:
                        self._chosen(takes_text)
            with gr.Accordion("History"):
                self.history = gr.Gallery(allow_preview=False, elem_id="history", container=False, **_PLAIN)
                self.more = gr.Button("Show older images", size="sm", visible=False)
        if has_run:
            with gr.Tab("The run"):
                self.reload = gr.Button("Load the newest checkpoint")
                self.reloaded, self.training = gr.HTML(), gr.HTML(elem_id="training")

    def _drawing(self) -> None:
        self.prompt = gr.Textbox(label="Prompt", placeholder="Describe an image", autofocus=True, max_lines=6)
        with gr.Row():
            self.draw = gr.Button("Draw", variant="primary", scale=3, min_width=120)
            self.stop = gr.Button("Stop", scale=1, min_width=80)
        with gr.Row(elem_id="examples"):
            self.examples = [gr.Button(size="sm", visible=False, min_width=0) for _ in range(EXAMPLES)]
        self.negative = _line("Negative prompt", placeholder="What the images should not show")
        with gr.Row():
            self.count = gr.Slider(1, MOST_IMAGES, 4, step=1, label="Images", buttons=[])
            self.seed = _line("Seed", placeholder="Random")
        with gr.Accordion("More options", open=False), gr.Row():
            self.options = {name: _line(label) for name, label in OPTIONS.items()}
            samplers = [("Default", ""), *((name, name) for name in get_args(SamplerName))]
            self.options["sampler"] = gr.Dropdown(samplers, value="", label="Sampler", min_width=120)
        self.upload = gr.UploadButton("Go on from an image of your own", size="md")

    def _chosen(self, takes_text: bool) -> None:
        with gr.Row():
            self.chosen = gr.Image(height=320, elem_id="chosen", min_width=240, **_PLAIN)
            with gr.Column(min_width=240):
                self.details = gr.HTML(elem_id="details")
        with gr.Row():
            self.vary = gr.Button("Variations", min_width=100)
            self.upscale = gr.Button("Upscale", min_width=100)
            self.download = gr.DownloadButton("Download", min_width=100)
        with gr.Tabs():
            with gr.Tab("Interpolate"), gr.Row():
                self.start = gr.Image(height=160, elem_id="start", alt_text="The first image", **_PLAIN)
                with gr.Column(scale=2):
                    self.set_start = gr.Button("Start from this image")
                    self.frames = gr.Slider(
                        2, MOST_IMAGES, INTERPOLATION_FRAMES, step=1, label="Frames", buttons=[]
                    )
                    self.interpolate = gr.Button("Interpolate to this image", variant="primary")
            # Gradio drops an update of a tab that it has not shown yet, so this one starts right.
            with gr.Tab("Edit by text", visible=takes_text) as self.edit_tab:
                self.source, self.target = _line("It shows"), _line("It should show")
                self.strength = gr.Slider(0, 1, EDIT_STRENGTH, step=0.05, label="Strength", buttons=[])
                self.edit = gr.Button("Edit the image", variant="primary")
            with gr.Tab("Inpaint") as self.inpaint_tab:
                self.canvas = gr.ImageEditor(
                    label="Paint over what should change",
                    type="pil",
                    format="png",
                    height=440,
                    sources=(),
                    transforms=(),
                    buttons=[],
                    layers=False,
                    brush=gr.Brush(default_size=32, colors=["#ff2d95"], color_mode="fixed"),
                    elem_id="canvas",
                )
                self.filling = _line("The whole result should show", visible=takes_text)
                self.inpaint = gr.Button("Fill the painted part", variant="primary")
