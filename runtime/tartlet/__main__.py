from tartlet.cli import main

main()
