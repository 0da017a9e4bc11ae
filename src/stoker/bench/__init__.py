"""The workloads that `stoker bench` runs, written against a protocol that other stores can meet too."""
