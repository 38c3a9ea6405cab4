"""A stage that learns the data's mean colour. A test copies this file into `dalle2_train/stages`."""

from dalle2_train.stages.spec import Recipe, StageSpec


class ColourStage(StageSpec):
    """The data's mean colour."""

    name = "colour"
    fixes = ("colour.start",)

    start: float = 0.0
    """The initial value of each channel."""

    def recipe(self, stage, session):
        import torch

        from dalle2_train.engine.engine import Engine
        from dalle2_train.trainers.base import Trainer
        from diffusion_core.pretrained import write_tensors

        class MeanColour(torch.nn.Module):
            def __init__(self, start):
                super().__init__()
                self.colour = torch.nn.Parameter(torch.full((3,), start))

            def forward(self, images):
                return (images.mean((2, 3)) - self.colour).square().mean()

        model = MeanColour(self.start)
        return Recipe(
            trainer=Trainer(model, {stage: Engine(model, self.train, session.runtime)}),
            reading={"image_size": 8},
            inputs_of=lambda batch: {"images": batch.images},
            validate=lambda held_out, module: held_out.previewed(module, None, None),
            save=lambda folder: write_tensors(folder.with_suffix(".safetensors"), model.state_dict()),
        )


SPEC = ColourStage
