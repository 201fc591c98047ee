from jaxrisk.cli.app import main

main()
