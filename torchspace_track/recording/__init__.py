"""What a run leaves behind: passive dataclasses, and the folder that stores them."""
