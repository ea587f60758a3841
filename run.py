"""`python run.py --variant improved` trains; `python run.py --help` lists the commands."""

import sys

from maddpg_np.cli import main

if __name__ == "__main__":
    sys.exit(main())
