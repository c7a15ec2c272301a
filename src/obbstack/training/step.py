"""One optimiser step, which never waits for the device."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from obbstack.detectors.base import Targets
from obbstack.settings import Recipe
from obbstack.training import team
from obbstack.training.acceleration import Replay, can_replay, compiled
from obbstack.training.devices import mixed_precision
from obbstack.training.sampling import Batch


def augment(batch: Batch, side: int) -> tuple[Tensor, Targets]:
    """Warp and recolour a batch, on the device where it lies."""
    pixels, warp, colour, targets = batch
    grid = F.affine_grid(warp, [len(warp), 3, side, side], align_corners=False)
    images = F.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    images = torch.baddbmm(colour[..., 3:], colour[..., :3], images.flatten(2))
    return images.clamp_(0, 255).unflatten(2, (side, side)), targets


def rate_share(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    """Return the share of the peak learning rate that a step uses."""
    total = recipe.epochs * steps_per_epoch
    done = step / total
    if recipe.schedule == "steps":
        share = 0.1 ** ((3 * step >= 2 * total) + (12 * step >= 11 * total))
    elif recipe.schedule == "exponential":
        share = 0.96 ** (step // steps_per_epoch)
    else:
        done, last = (done, 0.02) if recipe.schedule == "cosine" else (max(0, 2 * done - 1), 0.05)
        share = last + (1 - last) * (1 + math.cos(math.pi * done)) / 2
    return float(share * min(1, (step + 1) / (min(recipe.warmup_steps, total // 5) + 1)))


def _as_stored(tensor: Tensor) -> Tensor:
    """A contiguous view of a channels-last weight, which fused optimisers would otherwise copy."""
    return tensor.detach().permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor.detach()


def make_optimizer(weights: dict[str, Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in weights.items():
        spared = recipe.optimizer == "adamw" and (parameter.dim() < 2 or "position_bias" in name)
        rate = recipe.learning_rate * (recipe.backbone_rate if name.startswith("backbone") else 1)
        groups.setdefault((rate, 0 if spared else recipe.weight_decay), []).append(parameter)
    listed = [
        {"params": parameters, "lr": rate, "peak": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(listed, momentum=0.9, fused=True)
        # Fused SGD leaves its momentum as garbage if the very first step is skipped.
        for parameter in weights.values():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return (torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam)(
        listed, fused=True
    )


class Trainer:
    """A model, its optimiser and its moving average.

    With ``compile_for``, batches whose labels are padded to that length run compiled.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        side: int,
        steps_per_epoch: int,
        device: torch.device,
        compile_for: int | None = None,
    ) -> None:
        self.recipe, self.side, self.steps_per_epoch = recipe, side, steps_per_epoch
        self.device = device
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average = copy.deepcopy(model) if recipe.average_weights else model
        self.rank, self.processes = team.place()
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.weights = {name: _as_stored(p) for name, p in self.parameters.items()}
        self.optimizer = make_optimizer(self.weights, recipe)
        self.live, self.averaged = (
            [value for value in each.state_dict().values() if value.is_floating_point()]
            for each in (model, self.average)
        )
        shared = DistributedDataParallel(model) if self.processes > 1 else model
        self.plain = augment, shared
        self.compiled = {compile_for: (compiled(augment), compiled(shared))} if compile_for else {}
        replay = self.processes == 1 and can_replay(model, device)
        self.gradients = Replay(self._gradients, device) if replay else self._gradients

    def _gradients(self, *tensors: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and gradients of one part of a batch."""
        batch = Batch.of(x.to(self.device, non_blocking=True) for x in tensors)
        prepare, model = self.compiled.get(batch.targets.valid.shape[1], self.plain)
        inputs = prepare(batch, self.side)
        with mixed_precision(self.device):
            losses = model(*inputs)
        loss, gradients = torch.stack(list(losses.values())).sum(), {}
        loss.backward()
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                gradients[name], parameter.grad = _as_stored(parameter.grad).contiguous(), None
        return loss.detach(), gradients

    def step(self, number: int, parts: Sequence[Batch]) -> Tensor:
        """Learn from one batch and return its loss: NaN, and nothing learned, if not finite."""
        recipe, loss = self.recipe, torch.zeros((), device=self.device)
        for k, part in enumerate(parts):
            # Seeding every part makes a resumed or shared run repeat an unbroken, single one.
            torch.manual_seed(
                recipe.seed * 1_000_003 + number + 1 + 50_000_017 * (self.rank * len(parts) + k)
            )
            own, gradients = self.gradients(*part.tensors())
            loss += own / (len(parts) * self.processes)
            for name, gradient in gradients.items():
                if (weight := self.weights[name]).grad is not None:
                    weight.grad += gradient
                else:  # the next part's replay would overwrite it
                    weight.grad = gradient.clone() if k + 1 < len(parts) else gradient
        if self.processes > 1:
            distributed.all_reduce(loss)
        summed = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = nn.utils.get_total_norm(summed, foreach=True)
        broken = ~(norm + loss).isfinite()
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate_share(recipe, number, self.steps_per_epoch)
        # Fused optimisers read both on the device, as they do for a gradient scaler. The divisor
        # averages the parts and clips the norm.
        self.optimizer.found_inf = broken.float()  # type: ignore[attr-defined]
        self.optimizer.grad_scale = (norm / (recipe.clip_norm or math.inf)).clamp(min=len(parts))  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        if recipe.average_weights:
            # The average spans the last tenth of the steps so far, and at most 5,000.
            torch._foreach_lerp_(self.averaged, self.live, max(2e-4, 10 / (number + 10)))
        return torch.where(broken, torch.nan, loss)

    def is_finite(self) -> bool:
        return bool(nn.utils.get_total_norm(self.live, 1, foreach=True).isfinite())
