"""Judging a model: pair and template verification, identification, reports and data audits."""

from recognition.evaluation.metrics.verification import VerificationMetrics, verification_metrics
from recognition.evaluation.protocols.pair_verification import open_verification_sets, verify
from recognition.evaluation.report.plots import hardest_pairs_picture, verification_plots
