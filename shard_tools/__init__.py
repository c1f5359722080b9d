"""The `vstream` and `vstream-pack` commands."""
