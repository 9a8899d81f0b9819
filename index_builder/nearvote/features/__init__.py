"""Images to vectors: the pixels themselves, gradient histograms, or a pretrained encoder's embeddings."""

from nearvote.features.catalog import DEFAULT_ENCODER, create_extractor, restore_extractor
from nearvote.features.extractor import Extractor

__all__ = ["DEFAULT_ENCODER", "Extractor", "create_extractor", "restore_extractor"]
