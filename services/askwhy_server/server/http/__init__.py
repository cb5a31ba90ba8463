"""The HTTP/JSON transport. Only a server with `--http` imports it, and Starlette and Uvicorn."""
