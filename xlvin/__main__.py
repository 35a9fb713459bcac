from xlvin.cli import main

main()
