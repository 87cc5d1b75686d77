from retoma_server.cli import main

main()
