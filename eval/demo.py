"""Answers one prompt by all three methods, and compares their speed and their tokens."""

import resource
import sys

import tyro

import ddtree_jax as dd
from ddtree_jax.cli import console

PROMPT = (
    "A baker makes 48 rolls in the morning and 36 in the afternoon. She packs them in bags of 6 "
    "and sells each bag for $4. How much money does she make?"
)


def main(
    prompt: str = PROMPT, max_new_tokens: int = 96, temperature: float = 0.0, seed: int = 0
) -> None:
    console.start_jax()
    target = dd.load_target()
    drafter = dd.load_drafter(None, target)
    request = dd.Request(prompt, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    console.write(f"{prompt}\n")
    replies: dict[str, dd.Reply] = {}
    for method, tree in {"plain": None, "chain": dd.Chain(), "tree": "auto"}.items():
        console.write(f"\n--- {method}\n")
        for update in dd.stream(target, drafter, request, tree=tree):
            console.write(update.text)
            if update.reply:
                replies[method] = update.reply
        console.write("\n")

    plain = replies["plain"]
    print("\nmethod  tokens/s  speed-up  acceptance length  same tokens")
    for method, reply in replies.items():
        speed = reply.tokens_per_second
        same = "yes" if reply.token_ids == plain.token_ids else "NO"
        print(
            f"{method:6}  {speed:8.1f}  {speed / (plain.tokens_per_second or 1):8.2f}  "
            f"{reply.acceptance_length:17.2f}  {same:>11}"
        )
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.1f} GB")
    if any(reply.token_ids != plain.token_ids for reply in replies.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    with console.report():
        try:
            tyro.cli(main)
        except dd.InputError as error:
            raise SystemExit(f"error: {error}") from None
