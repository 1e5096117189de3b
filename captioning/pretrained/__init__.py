"""Other people's networks, which serve as backbones and detectors: found, identified and loaded.

A run may come from anyone, and names these networks. So no library is given such a name. It gets a
configuration that holds only data, and tensors that were read from safetensors.
"""
