from blankverse.cli import main

main()
