from ackwire.cli import main

main()
