"""The last step: onto the device, and from bytes to the numbers that a model takes."""
