"""Word segmentation, and part-of-speech tagging and parsing of English questions."""
