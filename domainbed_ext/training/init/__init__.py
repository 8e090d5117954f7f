"""Gives a model its first weights from a linear probe or from other runs."""
