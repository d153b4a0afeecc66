from fedlens.cli.main import main

main()
