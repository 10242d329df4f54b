from ddtree_jax.cli import command

raise SystemExit(command())
