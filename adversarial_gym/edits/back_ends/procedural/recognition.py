"""SigLIP, which matches photos with any words, and so needs no fixed set of classes."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.runtime.devices import accelerate
from adversarial_gym.runtime.errors import blame_model
from adversarial_gym.runtime.progress import muted

RECOGNISER = "google/siglip-base-patch16-224"


def embed_photo(photo: np.ndarray, device: str) -> Tensor:
    """A unit vector."""
    return _embed_pixels(
        cv2.resize(photo, (224, 224), interpolation=cv2.INTER_AREA).tobytes(), device
    )


def match(photo: np.ndarray, texts: Sequence[str], device: str) -> Tensor:
    """A logit for each text. Only their differences mean something."""
    scale = _load(device)[0].logit_scale.detach().exp().cpu()
    return scale * torch.stack([_embed_text(x, device) for x in texts]) @ embed_photo(photo, device)


@lru_cache(maxsize=64)
@torch.no_grad()
def _embed_pixels(pixels: bytes, device: str) -> Tensor:
    image = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(1, 224, 224, 3) / 127.5 - 1
    features = _load(device)[0].vision_model(image.permute(0, 3, 1, 2).to(device)).pooler_output
    return F.normalize(features)[0].cpu()


@lru_cache(maxsize=4096)
@torch.no_grad()
def _embed_text(text: str, device: str) -> Tensor:
    network, tokenizer = _load(device)
    tokens = torch.tensor([tokenizer.encode(text.lower()).ids])
    return F.normalize(network.text_model(tokens.to(device)).pooler_output)[0].cpu()


@cache
def _load(device: str) -> tuple[Any, Any]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
    from transformers import SiglipModel

    unused_tokens = muted("transformers.configuration_utils", "_token_id must be")
    with blame_model(RECOGNISER), torch.random.fork_rng(devices=[]), unused_tokens:
        network = SiglipModel.from_pretrained(RECOGNISER, dtype=torch.float32)
        tokenizer = Tokenizer.from_file(hf_hub_download(RECOGNISER, "tokenizer.json"))
    # It was trained on exactly 64 tokens, and reads the last.
    tokenizer.enable_truncation(64)
    tokenizer.enable_padding(length=64, pad_id=tokenizer.token_to_id("</s>"), pad_token="</s>")
    return accelerate(network.eval(), torch.device(device)), tokenizer
