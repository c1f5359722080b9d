"""`WebLoader`, and the resources behind it."""
