"""The networks: tensors in, tensors out, with shapes that do not depend on the data."""
