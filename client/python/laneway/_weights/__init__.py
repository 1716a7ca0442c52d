"""Syncing a model's weights, on the public API and for any framework. laneway.torch adapts it to PyTorch.

A version is its tensors' bytes in a row. Whoever holds one whole offers it, with the handle of an export. Those who
pull a version ask its source for their turn, and each then reads from the one before it, as far as that one has got. So
they form a chain, and the source sends one copy.
"""
