"""Neural Programmer (Neelakantan et al., 2017): a four-step program over one table."""
