"""`python -m shard_tools` is the `vstream` command."""

from shard_tools.cli import main

if __name__ == "__main__":
    main()
