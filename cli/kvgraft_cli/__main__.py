from kvgraft_cli.main import main

main()
