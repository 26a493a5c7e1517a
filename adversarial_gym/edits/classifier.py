"""The classifier under attack, with its own preprocessing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from adversarial_gym.edits.photos.labels import IMAGENET_CLASSES
from adversarial_gym.edits.scenario import name_of
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import evaluating, resolve_device
from adversarial_gym.runtime.errors import UsageError, VictimError, blame_model


class Classifier:
    """One RGB uint8 `(H, W, 3)` photo to a score for each class.

    `source` is a hub name, a timm or transformers model, a pair of a transformers model and its
    image processor, or a callable like this one.
    """

    def __init__(self, source: Any, device: str = "cpu", name: str | None = None) -> None:
        self.name = name or (source if isinstance(source, str) else name_of(source))
        self.classes: list[str] | None = None
        """The model's own class names, unless it has as many as ImageNet."""
        if isinstance(source, str):
            source = _place(_load(source), resolve_device(device))
        model, processor = source if isinstance(source, tuple) else (source, None)
        if hasattr(model, "pretrained_cfg"):
            self._scores, names = _from_timm(model), model.pretrained_cfg.get("label_names")
        elif hasattr(model, "name_or_path"):
            self._scores = _from_transformers(model, processor)
            names = [each for _, each in sorted(model.config.id2label.items())]
        elif callable(source):
            self._scores, names = source, None
        else:
            raise UsageError(
                f"classifier must be a hub name, a model or a callable, not {source!r}."
            )
        self._gives_logits = self._scores is not source
        # transformers makes up LABEL_0, LABEL_1 and so on.
        if names and len(names) not in (1, IMAGENET_CLASSES) and names[0] != "LABEL_0":
            self.classes = list(names)

    def __call__(self, photo: np.ndarray) -> np.ndarray:
        try:
            with torch.no_grad():
                scores = (
                    torch.as_tensor(self._scores(photo.copy())).squeeze().double().cpu().numpy()
                )
        except Exception as error:
            raise VictimError(
                f"The classifier ({self.name}) was given one RGB uint8 {photo.shape} array, and "
                f"gave no scores: {type(error).__name__}: {error}"
            ) from error
        if scores.ndim == 0:
            scores = self._both_classes(float(scores))
        if scores.ndim != 1 or np.isnan(scores).any() or not np.isfinite(scores.max()):
            raise VictimError(
                f"The classifier ({self.name}) must return a number for each class, not {scores}."
            )
        return scores.clip(min=-1e30)  # a log-probability may be minus infinity

    def _both_classes(self, output: float) -> np.ndarray:
        """One output is a model's logit of class 1, or a function's probability of it."""
        if self._gives_logits:
            return np.array([0, output])
        if not 0 <= output <= 1:
            raise VictimError(
                f"The classifier ({self.name}) must return a number for each class, or the "
                f"probability of class 1, not {output}. Apply a sigmoid to a logit."
            )
        return np.array([1 - output, output])


def _load(name: str) -> nn.Module:
    require_extra("vision", "A classifier from the hub", "timm", "transformers")
    with blame_model(name):
        if name.startswith("timm/"):
            import timm

            return timm.create_model(f"hf-hub:{name}", pretrained=True)
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification.from_pretrained(name)


def _place(model: Any, device: torch.device) -> nn.Module:
    """Still in float32. On an AMD CPU, each change saves a third of the time or more."""
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.forward = partial(_through_onednn, layer)  # type: ignore[method-assign]
    return model.to(device, memory_format=torch.channels_last)


def _through_onednn(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(inputs.to_mkldnn(), layer.weight, layer.bias).to_dense()


def _from_timm(model: Any) -> Callable[[np.ndarray], Any]:
    from timm.data import create_transform, resolve_model_data_config

    transform: Any = create_transform(**resolve_model_data_config(model))
    return lambda photo: _run(model, transform(Image.fromarray(photo))[None])


def _from_transformers(model: Any, processor: Any) -> Callable[[np.ndarray], Any]:
    from transformers import AutoImageProcessor

    if processor is None:
        if not model.name_or_path:
            raise UsageError(
                "This model's preprocessing is unknown. Pass (model, image_processor)."
            )
        with blame_model(model.name_or_path):
            processor = AutoImageProcessor.from_pretrained(model.name_or_path)
    prepare = partial(processor, return_tensors="pt")
    return lambda photo: _run(model, prepare(Image.fromarray(photo))["pixel_values"]).logits


def _run(model: nn.Module, pixels: torch.Tensor) -> Any:
    with evaluating(model):
        return model(pixels.to(next(model.parameters())))
