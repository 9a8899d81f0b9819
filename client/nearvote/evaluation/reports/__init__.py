"""Self-contained HTML pages. Importing this package loads matplotlib."""

from nearvote.evaluation.reports.audit import write_audit_report
from nearvote.evaluation.reports.evaluation import write_evaluation_report
from nearvote.evaluation.reports.tuning import write_tuning_report

__all__ = ["write_audit_report", "write_evaluation_report", "write_tuning_report"]
