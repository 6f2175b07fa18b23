"""Records the forward passes of a Python program that `bloomery capture` has started.

The program holds these files, and puts them on the command's path with `startup.py` as its
`sitecustomize`. They import nothing that the command has not imported itself, apart from `onnx`.
"""
