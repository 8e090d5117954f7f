"""The Python API. Each command is one of these functions, and its flags are the function's keywords.

No module here imports torch until its function is called, so that `--help` and the tables come quickly.
"""
