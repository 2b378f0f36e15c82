"""`generate` of a patched model: transformers' own prefill, and then one replay of a CUDA graph for each token.

entry.py     takes over the loop of `generate`, or says why transformers' own has to run
vetting.py   whether a model's code may be replayed
loop.py      the loop, in rounds that each have a graph and a cache of a fixed size
choice.py    picks each token, and text.py brings it to the host
rounds.py    records a step, with the cache of cache.py and the cosines and sines of angles.py
fusion.py    joins the step's kernels, and graph.py captures them
"""
