"""Wrong labels, duplicates and leaked test images."""

from nearvote.analysis.audit.auditing import Audit, Duplicates, Leak, Suspect, audit

__all__ = ["Audit", "Duplicates", "Leak", "Suspect", "audit"]
