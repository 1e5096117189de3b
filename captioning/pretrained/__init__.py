"""Finds, identifies and loads the pretrained networks that serve as backbones and detectors.

A run may come from anyone, and names these networks. So no library is given such a name. It gets a
configuration that holds only data, and tensors that were read from safetensors.
"""
