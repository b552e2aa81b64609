from tritongate.cli import main

raise SystemExit(main())
