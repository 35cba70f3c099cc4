from killcord_server.cli import main

main()
