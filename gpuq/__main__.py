import sys

from gpuq.cli import main

if __name__ == "__main__":
    sys.exit(main())
