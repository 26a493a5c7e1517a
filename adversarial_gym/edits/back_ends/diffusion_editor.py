"""A diffusers pipeline as ASA's editor."""

import inspect
import zlib
from typing import Any

import numpy as np
import torch
from PIL import Image

from adversarial_gym.edits.scenario import EditError, Editor
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError, blame_model

MODELS = {
    "flux2-klein": "black-forest-labs/FLUX.2-klein-4B",
    "instruct-pix2pix": "timbrooks/instruct-pix2pix",
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "Flux2KleinPipeline": {"num_inference_steps": 4, "guidance_scale": 1.0},  # it is distilled
    "StableDiffusionInstructPix2PixPipeline": {"num_inference_steps": 20},
    "QwenImageEditPipeline": {"true_cfg_scale": 4.0, "negative_prompt": " "},
}
_MULTIPLE = 16


class DiffusionEditor(Editor):
    """Edits at about `side` x `side` pixels, and scales back to the photo's size.

    Args:
        pipeline: A diffusers pipeline that takes `prompt` and `image`, or a name.
        device: Where a pipeline that is given by name is loaded.
        settings: Passed to each of its calls.
    """

    def __init__(
        self, pipeline: Any, device: str = "cpu", *, side: int = 512, **settings: Any
    ) -> None:
        if isinstance(pipeline, str):
            pipeline = _load(MODELS.get(pipeline, pipeline), device)
        kind = type(pipeline).__name__
        self._accepts = inspect.signature(pipeline.__call__).parameters
        if not {"prompt", "image", "generator"} <= self._accepts.keys():
            raise UsageError(f"{kind} does not edit an image from a prompt.")
        pipeline.set_progress_bar_config(disable=True)
        self._pipeline, self._side = pipeline, side
        self._settings = _SETTINGS.get(kind, {}) | settings
        self.name = f"{kind} ({pipeline.config.get('_name_or_path', 'unnamed weights')})"

    def __call__(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        original = Image.fromarray(photo)
        scale = self._side / (original.width * original.height) ** 0.5
        width, height = (max(64, round(n * scale / _MULTIPLE) * _MULTIPLE) for n in original.size)
        sizes = {"width": width, "height": height, "max_area": width * height}
        settings = {name: n for name, n in sizes.items() if name in self._accepts} | self._settings
        output = self._pipeline(
            prompt=instruction,
            image=original.resize((width, height), Image.Resampling.LANCZOS),
            # The same instruction gives the same edit, so that a scenario can be replayed.
            generator=torch.Generator().manual_seed(zlib.crc32(instruction.encode())),
            **settings,
        )
        if any(getattr(output, "nsfw_content_detected", None) or ()):
            raise EditError(f"The editor's safety checker blacked out {instruction!r}.")
        edited = output.images[0].convert("RGB")
        return np.array(edited.resize(original.size, Image.Resampling.LANCZOS))


def _load(name: str, device: str) -> Any:
    require_extra("vision", "A diffusion editor", "diffusers", "transformers")
    from diffusers import DiffusionPipeline

    with blame_model(name):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        return DiffusionPipeline.from_pretrained(name, torch_dtype=dtype).to(device)
