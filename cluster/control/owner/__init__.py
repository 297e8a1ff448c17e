"""The one place that changes a cluster."""
