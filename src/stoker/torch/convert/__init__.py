"""Checkpoints to and from the files that PyTorch itself writes: `torch.save`'s, and a stock DCP folder."""
