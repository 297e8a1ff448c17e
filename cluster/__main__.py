from cluster.commands.main import main

main()
