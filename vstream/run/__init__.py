"""Where the work is done: worker processes, or the threads of the trainer's own."""
