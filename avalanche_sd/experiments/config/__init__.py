"""Configs: their files, their keys and the presets."""
