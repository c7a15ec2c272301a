"""Small members, drawn tiles for them to learn, and the device that they run on."""

import numpy as np
import pytest
import torch

from obbstack.demo import draw_scene
from obbstack.geometry.rectangles import to_rectangles
from obbstack.presets import architecture, preset
from obbstack.settings import Recipe, group_of
from obbstack.training.weights import build

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


class Tiles:
    """Tiles in memory."""

    classes = ("plane", "ship")

    def __init__(self, images, objects):
        self.images, self.tile = images, max(images[0].shape)
        self.all_objects = np.concatenate([np.reshape(held, (-1, 6)) for held in objects]).astype(
            np.float32
        )
        self.first_object = np.cumsum([0, *map(len, objects)])

    def objects(self, tile):
        return self.all_objects[self.first_object[tile] : self.first_object[tile + 1]]

    def pixels(self, tile):
        return self.images[tile]


class Line(torch.nn.Module):
    """A model so small that the loop is all that runs."""

    def __init__(self):
        super().__init__()
        self.conv, self.poison = torch.nn.Conv2d(3, 2, 3), 1.0

    def forward(self, images, targets):
        with torch.autocast("cpu", enabled=False):
            return {"loss": self.poison * self.conv(images / 255).square().mean()}


def drawn_tiles(count=4, side=96):
    scenes = [draw_scene(np.random.default_rng(seed), side) for seed in range(count)]
    objects = [
        [[*to_rectangles(c[None])[0], Tiles.classes.index(name)] for name, c in held]
        for _, held in scenes
    ]
    return Tiles([np.asarray(image) for image, _ in scenes], objects)


def member(model, classes=2, **chosen):
    if model == "swin":
        model, chosen["backbone"] = "oriented_rcnn", "swin"
    torch.manual_seed(0)
    settings = preset(model, "small", {"pretrained": False, "backbone": "resnet10t"} | chosen)
    network = group_of(architecture(model).network, settings)
    return build(model, network, classes), group_of(Recipe, settings), network
