"""Finds what an algorithm keeps outside its state dict, so that it is saved and resumes."""
