from progdiff.cli.main import main

main()
