import sys

from caption_cli.main import main

sys.exit(main())
