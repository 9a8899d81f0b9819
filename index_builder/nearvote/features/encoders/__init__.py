"""Pretrained vision models as extractors.

`Encoder` pins a model's files (`checkpoints`) and a way of using it (`efforts`). It resizes each image
(`preprocessing`), runs a network, and appends the colours. DINOv2 runs on this package's own kernels (`dinov2`), and
every other model on torch (`torch_network`). Neither numba nor torch is imported until a model is loaded.
"""

from nearvote.features.encoders.cache import caching_embeddings
from nearvote.features.encoders.efforts import DEFAULT_ENCODER, default_encoder
from nearvote.features.encoders.encoder import Encoder

__all__ = ["DEFAULT_ENCODER", "Encoder", "caching_embeddings", "default_encoder"]
