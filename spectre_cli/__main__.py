from spectre_cli.app import main

main()
