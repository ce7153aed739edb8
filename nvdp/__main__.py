from nvdp.cli.main import main

main()
