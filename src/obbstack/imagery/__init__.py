"""Scenes, their tiles, and merging what was found in the tiles."""
