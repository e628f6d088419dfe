from sluice.services.cli.main import main

main()
