"""All that passes between the caller and the ranks: plain data, without torch.

It is private, since both ends are always the same release.
"""
