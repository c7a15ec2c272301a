"""Fusing the members' detections. Knows tables, not files, and never imports torch."""
