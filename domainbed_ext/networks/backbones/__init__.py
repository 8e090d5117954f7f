"""Builds backbones and loads their weights."""
