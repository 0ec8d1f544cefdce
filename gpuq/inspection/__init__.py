"""What the launcher would run on a GPU, and the machine code of it. None of this needs a GPU."""
