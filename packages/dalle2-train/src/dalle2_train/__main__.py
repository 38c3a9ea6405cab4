"""`python -m dalle2_train`, which is also how `torchrun -m` and `accelerate launch -m` start it."""

from .cli import main

main()
