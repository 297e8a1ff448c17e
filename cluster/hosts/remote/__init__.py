"""Hosts that are reached through ssh or srun."""
