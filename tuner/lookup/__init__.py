"""From a call to its launch. A serving process imports no further than this folder.

`kernel.py` launches a call that it has seen before. `dispatch.py` handles any other, and `choice.py` decides
which config it runs.
"""
