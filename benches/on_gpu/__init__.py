"""The cases of `benches/gpu.py`."""
