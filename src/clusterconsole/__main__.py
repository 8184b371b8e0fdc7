from clusterconsole.console.cli import main

main()
