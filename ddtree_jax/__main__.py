from ddtree_jax.cli import main

raise SystemExit(main())
