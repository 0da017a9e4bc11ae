"""What a checkpoint is in a store: its manifest, its place in a run, and when one is due. Free of any framework."""
