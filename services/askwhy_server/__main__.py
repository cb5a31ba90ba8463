from askwhy_server.cli.main import main

main()
