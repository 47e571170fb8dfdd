"""What the NNX and Linen modules share, and every use of a private Flax name."""
