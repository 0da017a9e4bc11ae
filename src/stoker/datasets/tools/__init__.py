"""What `stoker dataset` does beyond opening a dataset: checking it, writing it anew, and looking things up."""
