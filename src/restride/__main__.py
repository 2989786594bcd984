import sys

from restride.cli import main

sys.exit(main())
