"""The tfcluster command, for a checkout: python cli.py --help"""

from cluster.commands.main import main

if __name__ == "__main__":
    main()
