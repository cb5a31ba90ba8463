"""The analyses that fill an audit's summary. `summary.create_analyses` lists them."""
