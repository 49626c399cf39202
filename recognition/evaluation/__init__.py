"""Judging a model: pair and template verification, identification, reports and data audits."""

from recognition.evaluation.metrics.verification import VerificationMetrics, verification_metrics
from recognition.evaluation.protocols.sets import open_verification_sets
from recognition.evaluation.report.plots import hardest_pairs_picture, verification_plots
