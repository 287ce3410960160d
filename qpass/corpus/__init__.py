"""Calibration and evaluation sets: from files and records to a seeded mix of token sequences."""

from qpass.corpus.corpus import Corpus

__all__ = ["Corpus"]
