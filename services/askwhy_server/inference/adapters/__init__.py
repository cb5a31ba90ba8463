"""One adapter for each family of networks. None depends on the backend that runs it."""
