from .cli import main

main(prog_name="torchspace-track")
