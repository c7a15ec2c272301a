"""Teaching a backbone that has no pretrained weights to imitate one that has."""

from torch import Tensor, nn
from torch.nn import functional as F

from obbstack.detectors.backbone import Trunk
from obbstack.detectors.base import Targets


class Imitation(nn.Module):
    """Its losses fall as each of the student's maps comes to predict the teacher's."""

    static = True

    def __init__(self, student: Trunk, teacher: Trunk) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher
        teacher.freeze(list(teacher.children()), norms=True)
        pairs = zip(student.channels, teacher.channels, strict=True)
        self.adapters = nn.ModuleList(nn.Conv2d(own, theirs, 1) for own, theirs in pairs)

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        levels = zip(self.adapters, self.student(images), self.teacher(images), strict=True)
        return {
            # Standardised, so that every channel and level counts alike.
            f"map {level}": F.mse_loss(
                adapter(own).float(),
                F.batch_norm(theirs.float(), None, None, training=True, eps=1e-2),
            )
            for level, (adapter, own, theirs) in enumerate(levels)
        }
