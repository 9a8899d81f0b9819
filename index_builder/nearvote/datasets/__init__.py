"""Files -> images and labels.

`discovery` asks every reader in `readers` what a path holds. A reader hands back labels at once and images on
demand, and `loading` does what all formats share: label types and the limit. Pictures stay undecoded.
"""

from nearvote.datasets.dataset import Dataset
from nearvote.datasets.files import find_pictures
from nearvote.datasets.loading import SAMPLE, load, load_sample, splits

__all__ = ["SAMPLE", "Dataset", "find_pictures", "load", "load_sample", "splits"]
