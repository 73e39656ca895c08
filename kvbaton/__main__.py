from kvbaton.cli import main

main()
