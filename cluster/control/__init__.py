"""The life of a cluster: start, membership, faults, programs and names."""
