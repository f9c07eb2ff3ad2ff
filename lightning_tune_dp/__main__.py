import sys

from lightning_tune_dp._cli.main import main

sys.exit(main())
