"""Compare this machine's back end with transformers, try that it is reproducible, and time it."""

import argparse

from tokenloom.api.config import ExecutorConfig
from tokenloom.cli.checkup import BATCH_SIZE, examine
from tokenloom.cli.options import add_model_arguments, config_fields

add_arguments = add_model_arguments


def main(args: argparse.Namespace) -> int:
    if args.quantization:
        args.error("--quantization changes the model, so there would be nothing to compare it with")
    if (found := examine(args.model, ExecutorConfig(**config_fields(args)))) is None:
        return 0
    change = f"the bits change when {' and when '.join(found.unstable)}"
    excuse = "the reference kernels allow" if found.model_impl == "native" else "transformers' modelling code allows"
    changed = f"FAILED  {change}" if found.promises_bits else f"no      {change}, as {excuse}"
    way = "" if found.model_impl == "native" else " through transformers"
    kernels = "" if found.kernels == "cpu" else f" with the {found.kernels} kernels"
    print(f"{args.model}{way} on {found.device}, computing in {found.dtype}{kernels}")
    print(
        f"Right         {'ok' if found.is_right else 'FAILED':6}  "
        f"log probs are within {found.error:.1e} of transformers' in float32; the limit is {found.limit:.1e}"
    )
    print(f"Reproducible  {changed if found.unstable else 'ok      the same bits alone, crowded, chunked and reused'}")
    print(f"Speed         {found.single_speed:,.0f} tokens/s for one stream, {found.batch_speed:,.0f} for {BATCH_SIZE}")
    print(f"Verdict       {'PASSED' if found.has_passed else 'FAILED: do not rely on this device'}")
    return int(not found.has_passed)
