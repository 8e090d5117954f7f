import os

# Before torch loads. It hides a CPU's bf16, so that the default precision is the same on every machine.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
