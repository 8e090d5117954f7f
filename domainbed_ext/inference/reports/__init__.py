"""Texts, pages and figures about a trained model."""
