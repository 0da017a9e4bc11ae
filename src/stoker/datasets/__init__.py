"""What a dataset's samples are, and in which order a run sees them. Free of any framework."""
