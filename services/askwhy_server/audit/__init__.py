"""Evaluates and attacks a whole data set. Any number of processes can share or resume an audit."""
