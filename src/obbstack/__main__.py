from obbstack.cli.main import main

main()
