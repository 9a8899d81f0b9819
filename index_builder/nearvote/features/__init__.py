"""Images to vectors: the pixels themselves, gradient histograms, or a pretrained encoder's embeddings."""

from nearvote.features.catalog import create_extractor, restore_extractor
from nearvote.features.encoders import DEFAULT_ENCODER, caching_embeddings, default_encoder
from nearvote.features.extractor import Extractor

__all__ = [
    "DEFAULT_ENCODER",
    "Extractor",
    "caching_embeddings",
    "create_extractor",
    "default_encoder",
    "restore_extractor",
]
