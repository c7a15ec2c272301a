"""What some formats need to be told, because their files do not say it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from obbstack.errors import InputError, suggest
from obbstack.names import class_key


@dataclass(frozen=True)
class Options:
    format: str | None = None  # found from the content if None
    names: tuple[str, ...] | None = None  # the classes that numbers stand for
    fallback_names: tuple[str, ...] | None = None  # if neither the user nor the files give names
    aliases: Mapping[str, str] = field(default_factory=dict)  # class renames
    classes: tuple[str, ...] | None = None  # the only classes that labels may have
    images: Mapping[str, Path] = field(
        default_factory=dict
    )  # by scene, for sizes and map positions
    image_size: tuple[int, int] | None = None  # width and height of every scene
    class_column: str | None = None
    layer: str | None = None

    def alias(self, label: str) -> str:
        return next(
            (new for old, new in self.aliases.items() if class_key(old) == class_key(label)), label
        )

    def name_of(self, number: int, where: str) -> str:
        names = self.names or (self.fallback_names if number == 0 else None)
        if names is None:
            raise InputError(
                f"{where}: classes are numbers here. Give their names in order, "
                "with --names or the config's `names`."
            )
        if not 0 <= number < len(names):
            raise InputError(f"{where}: class {number} is not among the {len(names)} names given")
        return names[number]

    def image_of(self, scene: str, why: str) -> Path:
        if scene not in self.images:
            near = f" {suggest(scene, self.images)}" if self.images else ""
            raise InputError(
                f"{why}, but there is no image of scene '{scene}'. Give --images.{near}"
            )
        return self.images[scene]

    def size_of(self, scene: str, where: str) -> tuple[int, int]:
        if self.image_size is not None:
            return self.image_size
        from obbstack.imagery.scenes import open_scene  # GDAL is slow to import

        why = f"{where}: YOLO corners are fractions of the image size (see also --image-size)"
        with open_scene(self.image_of(scene, why)) as dataset:
            return dataset.width, dataset.height
