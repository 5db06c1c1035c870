from jreg.cli import main

main()
