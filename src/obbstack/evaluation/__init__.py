"""Scoring detections against labels, by the DOTA protocol."""
