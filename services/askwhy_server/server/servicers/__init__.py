"""gRPC servicers, which convert a request, delegate it and return the result."""
