"""Times tfcluster beside its peers, alternately and in one run."""
