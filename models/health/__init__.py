"""Faults of the deployment as a whole, for probes, `doctor`, the overview and metrics."""
