"""The classifier under attack, with its own preprocessing."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.models import Inception3
from torchvision.transforms import v2

from adversarial_gym.edits.photos.labels import are_imagenets
from adversarial_gym.edits.scenario import name_of
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import accelerate, evaluating, resolve_device
from adversarial_gym.runtime.errors import UsageError, VictimError, blame_model

Prepare = Callable[[Image.Image], Tensor]
_RESHAPES = "(Uns|S)queeze|(Unsafe)?View|Reshape|Select|Slice|ToCopy|Clone|Alias"


class Classifier:
    """One RGB uint8 `(H, W, 3)` photo to a score for each class.

    `source` is a hub name, a timm, transformers or torchvision model, a pair of any model and
    its transform or image processor, or a callable like this one.
    """

    def __init__(self, source: Any, device: str = "cpu", name: str | None = None) -> None:
        model, preprocessing = source if isinstance(source, tuple) else (source, None)
        self.name = name or (source if isinstance(source, str) else name_of(model))
        if isinstance(source, str):
            model = accelerate(_load(source), resolve_device(device))
        names: Sequence[str] = ()
        prepare: Prepare | None
        if hasattr(model, "name_or_path"):
            prepare = _from_transformers(model, preprocessing)
            names = [each for _, each in sorted(model.config.id2label.items())]
        elif hasattr(model, "pretrained_cfg"):
            prepare, names = preprocessing or _from_timm(model), _timm_names(model)
        elif isinstance(model, nn.Module):
            prepare = preprocessing or _from_torchvision(model)
        elif callable(source):
            prepare = None
        else:
            raise UsageError(
                f"classifier must be a hub name, a model or a callable, not {source!r}."
            )
        self._model, self._prepare = model, prepare
        self._gives_logit: bool | None = None if prepare else False
        self.classes = _own_classes(names)
        """The model's own class names, unless they are ImageNet's."""

    def __call__(self, photo: np.ndarray) -> np.ndarray:
        try:
            with torch.no_grad():
                output = (
                    self._run(self._pixels(photo)) if self._prepare else self._model(photo.copy())
                )
                scores = torch.as_tensor(output).squeeze().double().cpu().numpy()
        except Exception as error:
            given, hint = "its preprocessed pixels", ""
            if not self._prepare:
                given = f"one RGB uint8 {photo.shape} array"
                if isinstance(self._model, nn.Module):
                    hint = "Pass this module with its preprocessing, as (model, transform). "
            raise VictimError(
                f"{hint}The classifier ({self.name}) was given {given}, and gave no scores: "
                f"{type(error).__name__}: {error}"
            ) from error
        if scores.ndim == 0:
            scores = self._both_classes(float(scores), photo)
        if scores.ndim != 1 or np.isnan(scores).any() or not np.isfinite(scores.max()):
            raise VictimError(
                f"The classifier ({self.name}) must return a number for each class, not {scores}."
            )
        return scores.clip(min=-1e30)  # a log-probability may be minus infinity

    def _pixels(self, photo: np.ndarray) -> Tensor:
        assert self._prepare is not None
        pixels = self._prepare(Image.fromarray(photo))
        return pixels.reshape(1, *pixels.shape[-3:]).to(next(self._model.parameters(), pixels))

    def _run(self, pixels: Tensor) -> Tensor:
        with evaluating(self._model):
            output = self._model(pixels)
        return getattr(output, "logits", output)

    def _both_classes(self, output: float, photo: np.ndarray) -> np.ndarray:
        """One output is the probability of class 1, or its logit if a model ends in no sigmoid."""
        if self._gives_logit is None:
            with torch.inference_mode(False), torch.enable_grad():
                pixels = self._pixels(photo).requires_grad_()
                self._gives_logit = not _ends_in_sigmoid(self._run(pixels))
        if self._gives_logit:
            return np.array([0, output])
        if not 0 <= output <= 1:
            raise VictimError(
                f"The classifier ({self.name}) must return a number for each class, or the "
                f"probability of class 1, not {output}. Apply a sigmoid to a logit."
            )
        return np.array([1 - output, output])


def _load(name: str) -> nn.Module:
    """In float32, whatever it was saved in: a CPU is slow at half precision, and margins tie."""
    require_extra("vision", "A classifier from the hub", "timm", "transformers")
    with blame_model(name):
        if name.startswith("timm/"):
            import timm

            model = timm.create_model(f"hf-hub:{name}", pretrained=True)
            headless = not model.num_classes
        else:
            from transformers import AutoModelForImageClassification

            model, loading = AutoModelForImageClassification.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
            headless = any("classifier" in key for key in loading["missing_keys"])
    if headless:
        raise UsageError(f"{name} has no trained head, so it is no classifier.")
    return model


def _from_timm(model: Any) -> Prepare:
    from timm.data import create_transform, resolve_model_data_config

    transform: Any = create_transform(**resolve_model_data_config(model))
    return transform


def _timm_names(model: Any) -> Sequence[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := model.pretrained_cfg.get("label_names"):
        return names if len(names) == model.num_classes else ()
    if (subset := infer_imagenet_subset(model)) in (None, "imagenet-1k"):
        return ()
    described = ImageNetInfo(subset)
    names = described.label_names()
    return [f"{each} {described.label_name_to_description(each)}" for each in names]


def _from_transformers(model: Any, processor: Any) -> Prepare:
    from transformers import AutoImageProcessor

    if processor is None:
        if not model.name_or_path:
            raise UsageError(
                "This model's preprocessing is unknown. Pass (model, image_processor)."
            )
        with blame_model(model.name_or_path):
            processor = AutoImageProcessor.from_pretrained(model.name_or_path)
    return lambda image: processor(image, return_tensors="pt")["pixel_values"]


def _from_torchvision(model: nn.Module) -> Prepare | None:
    """What torchvision's own weights were trained with. Any other module takes the photo itself."""
    parts = model if isinstance(model, nn.Sequential) else [model]
    kinds = (base.__module__ for part in parts for base in type(part).__mro__)
    if not any(kind.startswith("torchvision.models") for kind in kinds):
        return None
    side = getattr(model, "image_size", 299 if isinstance(model, Inception3) else 224)
    scaling = [v2.Resize(side), v2.CenterCrop(side), v2.ToImage(), v2.ToDtype(torch.float32, True)]
    return v2.Compose([*scaling, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


def _own_classes(names: Sequence[str]) -> list[str] | None:
    # transformers makes up LABEL_0, LABEL_1 and so on.
    if len(names) < 2 or names[0] == "LABEL_0":
        return None
    return None if are_imagenets(names) else list(names)


def _ends_in_sigmoid(output: Tensor) -> bool:
    node: Any = output.grad_fn
    while node is not None and re.match(_RESHAPES, node.name()):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
