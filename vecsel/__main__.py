import sys

from vecsel.cli.main import main

sys.exit(main())
