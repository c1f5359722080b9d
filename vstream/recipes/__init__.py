"""Datasets that give the batches of other systems' loaders, built from the public parts."""

from typing import TYPE_CHECKING, Any

from vstream.recipes.cosmos import cosmos_transfer
from vstream.recipes.cosmos_hydra import register_cosmos_transfer
from vstream.recipes.dit import dit_imagenet
from vstream.recipes.fastvideo_latents import fastvideo
from vstream.recipes.nemo import nemo_dit
from vstream.recipes.nemo_synthetic import nemo_fake
from vstream.recipes.videox import videox_fun, videox_fun_safetensors, videox_fun_text

__all__ = [
    "cosmos_transfer",
    "dit_imagenet",
    "fastvideo",
    "nemo_dit",
    "nemo_fake",
    "register_cosmos_transfer",
    "videox_fun",
    "videox_fun_safetensors",
    "videox_fun_text",
]

# Not in `__all__`, and imported on first use, as it needs Lightning.
if TYPE_CHECKING:
    from vstream.recipes.nemo_lightning import NemoDataModule as NemoDataModule
else:

    def __getattr__(name: str) -> Any:
        if name == "NemoDataModule":
            from vstream.recipes.nemo_lightning import NemoDataModule

            return NemoDataModule
        raise AttributeError(f"module 'vstream.recipes' has no attribute {name!r}")
