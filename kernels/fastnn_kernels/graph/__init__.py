"""A network as operations on tensors, and the steps that are made from it. Nothing here knows a device."""
