"""`python -m nearvote.cli`."""

from nearvote.cli import main

raise SystemExit(main())
