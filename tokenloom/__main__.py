from tokenloom.bindings.cli import main

raise SystemExit(main())
