"""QANet (Yu et al., 2018): reading comprehension with convolutions and self-attention."""
