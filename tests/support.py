"""Builders and slow, obvious oracles that several test files share."""

import numpy as np
import shapely

from obbstack.table import Boxes, encode, positions


def corners(*boxes):
    """Corners of cx, cy, w, h, degrees rows, computed apart from the product's own code."""
    cx, cy, w, h, degrees = np.array(boxes, float).reshape(-1, 5).T[..., None]
    z = (
        cx
        + 1j * cy
        + (w * [-1, 1, 1, -1] + 1j * h * [-1, -1, 1, 1]) / 2 * np.exp(1j * np.radians(degrees))
    )
    return np.stack([z.real, z.imag], axis=-1)


def shapely_iou(a, b):
    origin = np.asarray(a)[..., :1, :]
    a, b = shapely.polygons(a - origin), shapely.polygons(b - origin)
    shared = shapely.area(shapely.intersection(a, b))
    return shared / (shapely.area(a) + shapely.area(b) - shared)


def same_shape(found, *boxes, iou=0.9999):
    found = np.reshape(found, (-1, 4, 2))
    return len(found) == len(boxes) and bool((shapely_iou(found, corners(*boxes)) > iou).all())


def random_boxes(rng, count, extent=200):
    return rng.uniform([0, 0, 20, 8, -180], [extent, extent, 80, 20, 180], (count, 5))


def table(
    boxes, score=None, label="ship", scene="s", difficult=0, scenes=(), classes=(), listed=False
):
    points = corners(*boxes) if np.ndim(boxes) < 3 else np.array(boxes, float)
    scene, label = (np.broadcast_to(names, len(points)).tolist() for names in (scene, label))
    scenes, classes = encode([*scene, *scenes])[0], encode([*label, *classes])[0]
    if score is None:
        columns = {"difficult": np.broadcast_to(difficult, len(points)).astype(bool)}
    else:
        columns = {"score": np.broadcast_to(score, len(points)).astype(float)}
    return Boxes(
        scenes,
        classes,
        positions(scene, scenes),
        positions(label, classes),
        points,
        columns,
        listed,
    )


def rows_of(boxes):
    """A table's content, whatever the order of its rows and names."""
    extra = boxes.columns.get("score", boxes.difficult)
    return sorted(
        (boxes.scenes[s], boxes.classes[k], *np.round(c.ravel(), 6).tolist(), round(float(x), 12))
        for s, k, c, x in zip(boxes.scene, boxes.label, boxes.corners, extra, strict=True)
    )


def simulated_labels(seed=0, scenes=40, per_scene=12):
    rng = np.random.default_rng(seed)
    slot = np.tile(np.arange(per_scene), scenes)
    boxes = random_boxes(rng, scenes * per_scene, 20)
    boxes[:, :2] += 110 * np.stack([slot % 8, slot // 8], axis=1) + 50
    names = np.repeat([f"s{k:03d}" for k in range(scenes)], per_scene)
    return boxes, table(
        boxes, label=rng.choice(["plane", "ship"], len(boxes)), scene=names, listed=True
    )


def simulated_member(boxes, labels, seed, noise=0.08, grow=1.0, shift=0.0, sharpness=1.0):
    """Find most objects with noisy boxes, and raise as many false alarms."""
    rng = np.random.default_rng([seed, 99])
    seen = np.flatnonzero(rng.random(len(boxes)) < 0.88)
    found = boxes[seen].copy()
    found[:, :2] += shift + rng.normal(0, noise, (len(seen), 2)) * found[:, 3:4]
    found[:, 2:4] *= grow * np.exp(rng.normal(0, noise, (len(seen), 2)))
    found[:, 4] += rng.normal(0, 30 * noise, len(seen))
    logits = np.r_[rng.normal(1, 1.2, len(seen)), rng.normal(-1.5, 1.2, len(boxes))]
    source = np.r_[seen, np.arange(len(boxes))]
    return table(
        np.vstack([found, random_boxes(rng, len(boxes), 900)]),
        1 / (1 + np.exp(-sharpness * logits)),
        np.array(labels.classes)[labels.label[source]],
        np.array(labels.scenes)[labels.scene[source]],
    )


def world(seed, scenes=40, per_scene=12, **members):
    boxes, labels = simulated_labels(seed, scenes, per_scene)
    members = members or {
        "a": {},
        "b": {"noise": 0.12, "sharpness": 2},
        "c": {"grow": 1.15, "shift": 1},
    }
    return labels, {
        name: simulated_member(boxes, labels, 10 * seed + k, **how)
        for k, (name, how) in enumerate(members.items())
    }


def write_raster(path, pixels, **profile):
    import rasterio

    pixels = np.atleast_3d(pixels)
    height, width, count = pixels.shape
    with rasterio.open(
        path, "w", width=width, height=height, count=count, dtype=pixels.dtype, **profile
    ) as out:
        out.write(pixels.transpose(2, 0, 1))
    return path


def utm(x=500000, y=5400000, size=0.5):
    from rasterio import Affine

    return {"crs": "EPSG:32632", "transform": Affine(size, 0, x, 0, -size, y)}


def write_layer(path, shapes, crs="EPSG:32632", layer=None, **fields):
    import pyogrio.raw

    columns = [
        np.array(values, object if isinstance(values[0], str) else None)
        for values in fields.values()
    ]
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapes),
        columns,
        list(fields),
        crs=crs,
        layer=layer,
        geometry_type="Unknown",
    )
    return path
