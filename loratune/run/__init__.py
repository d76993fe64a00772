"""The one loop, and what surrounds it: evaluation, checkpoints, the run's folder, reports and export."""
