"""The manual's commands and code run as written, and its reference follows the settings."""

import json
import os
import re
import shlex
from dataclasses import fields

import numpy as np
import pyogrio
import shapely
import torch
import yaml
from runs import REPOSITORY, TOY
from support import simulated_labels, simulated_member, utm, write_layer, write_raster
from test_papers import miniature

import obbstack
from obbstack import config, settings
from obbstack.cli.main import execute
from obbstack.config_file import load_config
from obbstack.demo import draw_scene
from obbstack.formats.writing import write
from obbstack.training.sampling import pad_targets

SECTIONS = {
    "Top level": [config.Config],
    "`dataset`": [config.Dataset],
    "A trained member": [config.Trained],
    "Its tiling": [settings.Tiling],
    "Its network": [settings.Network],
    "Only `bbavectors`": [settings.BBAVectorsNetwork, settings.Network],
    "Only `oriented_rcnn`, `roi_transformer` and `redet`": [settings.RCNNNetwork, settings.Network],
    "Only `roi_transformer` and `redet`": [settings.CascadeNetwork, settings.RCNNNetwork],
    "Only `redet`": [settings.ReDetNetwork, settings.CascadeNetwork],
    "Only `rtmdet`": [settings.RTMDetNetwork, settings.Network],
    "Its recipe": [settings.Recipe],
    "Its inference": [settings.Inference],
    "Its merging": [settings.Merging],
    "An imported member": [config.Imported],
    "A checkpoint as a member": [config.Checkpoint],
    "`resources`": [config.Resources],
    "`ensemble`": [config.Ensemble],
    "`paper`": [config.Paper],
}


def keys_of(group):
    """Each key's type, default and description."""
    if hasattr(group, "model_fields"):
        return {
            name: (f.annotation, ... if f.is_required() else f.default, f.description)
            for name, f in group.model_fields.items()
        }
    return {f.name: (f.type, f.default, f.metadata["description"]) for f in fields(group)}


def reference():
    lines = []
    for title, (group, *bases) in SECTIONS.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for name, (kind, default, text) in keys_of(group).items():
            if text and not any(name in keys_of(base) for base in bases):
                choices = re.match(r"typing\.(?:Optional\[typing\.)?Literal\[(.*?)\]", str(kind))
                text += (
                    " One of " + re.sub(r"'?([\w.-]+)'?", r"`\1`", choices[1]) + "."
                    if choices
                    else ""
                )
                shown = (
                    "required"
                    if default is ...
                    else f"`{json.dumps(default, default=lambda _: {})}`".replace('"', "")
                )
                lines.append(f"| `{name}` | {shown} | {text} |")
    return "\n".join(lines) + "\n"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.S)


def commands(page):
    return [shlex.split(line)[1:] for block in blocks(page, "sh") for line in block.splitlines()]


def test_the_configuration_page_lists_every_setting():
    page = REPOSITORY / "docs/configuration.md"
    head, end, tables = page.read_text().partition("-->\n")
    if os.environ.get("OBBSTACK_WRITE_DOCS"):
        page.write_text(head + end + (tables := reference()))
    assert tables == reference()


def test_links_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
                assert anchor in [title.lower().replace(" ", "-") for title in titles]


def test_ensembling_converting_and_the_library_work_as_written(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("val", "test")):
        boxes, labels = simulated_labels(seed, scenes=12)
        write(labels, tmp_path / f"{split}/labelTxt")
        write(simulated_member(boxes, labels, seed), tmp_path / f"a/{split}")
        write(simulated_member(boxes, labels, seed + 2), tmp_path / f"b/{split}.zip")
    (tmp_path / "test.txt").write_text("\n".join(labels.scenes))
    for command in commands("ensembling.md") + commands("formats.md"):
        cli(*command)
    fused, alone = (
        obbstack.evaluate("test/labelTxt", path).mean["ap50"]["area"]
        for path in ("submission.zip", "a/test")
    )
    assert fused > alone + 0.05
    for code in blocks("api.md", "python"):
        exec(code, {})
    (tmp_path / "c.yaml").write_text(blocks("ensembling.md", "yaml")[0])
    assert list(load_config(tmp_path / "c.yaml").members) == ["a", "b"]


def test_own_imagery_ends_in_a_map_as_written(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(REPOSITORY / "tests")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"))
    for seed, (folder, layer) in enumerate(
        [("survey/rasters", "survey/ships.gpkg"), ("new", "checked.gpkg")]
    ):
        image, objects = draw_scene(np.random.default_rng(seed), 640)
        (tmp_path / folder).mkdir(parents=True)
        write_raster(f"{folder}/scene.tif", 40 * np.asarray(image, np.uint16), **utm())
        outlines = np.array([corners for _, corners in objects]) * [0.5, -0.5] + [500000, 5400000]
        write_layer(layer, shapely.polygons(outlines), type=[name for name, _ in objects])
    init, *rest = commands("own-imagery.md")
    cli(*init)
    written = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert written["dataset"] == yaml.safe_load(blocks("own-imagery.md", "yaml")[0])["dataset"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(written | {"members": {"quick": TOY}}))
    for command in rest:
        cli(*command)
    counts = {
        name: pyogrio.read_info("errors.gpkg", name)["features"] for name in ("hits", "misses")
    }
    assert sum(counts.values()) == len(objects)


def test_a_papers_dry_run_works_as_written(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    miniature("dota-1.0", tmp_path / "DOTA")
    (tmp_path / "paper.yaml").write_text(blocks("papers.md", "yaml")[0] + "  partial: true\n")
    assert execute(commands("papers.md")[0]) == 0
    said = capfd.readouterr().out
    assert re.search(r"train_member +3\n", said)
    assert "tiles: up to 18 to cut" in said


def test_the_example_member_learns():
    exec(blocks("adding-a-member.md", "python")[0], space := {})
    torch.manual_seed(0)
    model, images = (
        space["OneLevel"](settings.Network("resnet10t"), 2, None),
        255 * torch.rand(2, 3, 64, 64),
    )
    targets = pad_targets([np.array([[20, 30, 24, 10, 0.5, 1]], np.float32)] * 2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step in range(80):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 80)
        optimizer.zero_grad()
        sum(model(images, targets).values()).backward()
        optimizer.step()
    found = model.detect(images, 4, 0.01)
    assert found.labels[:, 0].tolist() == [1, 1]
    assert (found.corners[:, 0].mean(1) - torch.tensor([20, 30])).abs().max() < 4
