"""The parts of gpu_check.py. Only `bench` and `worker` are imported by the script itself, and they need no torch."""
