"""Model folders: writing one from the ranks' shards, and reading anybody's checkpoint.

`model_format` says how a model's own library would save it, `writer` streams the tensors into that
form, and `weights.open_weights` reads a checkpoint.
"""
