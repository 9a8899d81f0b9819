"""From neighbours to a label, and the chance that it is right.

A class is given by its position among the sorted labels. `vote` picks the winners, and `Tally` works out the shares and
chances for whoever reads them. Chances come from a `Calibration`, which is fitted on `Evidence`: the neighbours of
images whose class is known and that were kept out of their own search, along with other shots of the same scene.
"""

from nearvote.voting.calibration import Calibration
from nearvote.voting.counting import Rule, share_out, vote
from nearvote.voting.evidence import SAMPLE, Evidence, Holdout, Labelled, Search, gather_evidence
from nearvote.voting.tally import Tally, vote_by_label, votes_of

__all__ = [
    "SAMPLE",
    "Calibration",
    "Evidence",
    "Holdout",
    "Labelled",
    "Rule",
    "Search",
    "Tally",
    "gather_evidence",
    "share_out",
    "vote",
    "vote_by_label",
    "votes_of",
]
