"""`python -m ruqlm_cli`, which is how `torchrun -m` and `accelerate launch -m` start the command."""

from .main import main

main()
