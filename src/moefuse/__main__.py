from moefuse.cli import main

main()
