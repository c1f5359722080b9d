"""The work behind `vstream info`, `plan`, `preview`, `bench` and `demo`."""
