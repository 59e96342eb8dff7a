from kvgraft_cli.start import start

start()
