"""What the tests' ranks run: `program.py TARGET FOLDER...` prints a line of JSON for each model.

With DYING set to its number, a rank is then killed in the middle of a reply.
"""

import json
import os
import signal
import sys

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.llm import folders
from fusewright.llm.graphs import StepJob
from fusewright.llm.ranks.group import RankGroup

PROMPT, COUNT = list(range(5, 257, 20)), 8


def main(target, *models):
    exchanges, exchange = [], RankGroup.exchange
    RankGroup.exchange = lambda *given: exchanges.append(1) or exchange(*given)
    folders.activation_type = lambda chip: DType.F32  # so that no tie goes another way
    for model in models:
        generator = fw.Generator(model, target, max_sequences=1, context=32)
        for _ in range(2):
            exchanges.clear()
            (reply,) = generator.generate([PROMPT], max_tokens=COUNT, ignore_eos=True)
        plan = generator._engine.plans[StepJob("decode", 1)][0].plan
        steps = [each.collective.value for each in plan.launches if each.collective]
        line = {"tokens": reply.tokens, "steps": steps, "host_calls": len(exchanges)}
        print(f"{json.dumps(line)}\n", end="", flush=True)
    if "DYING" in os.environ:
        for _ in generator.stream(PROMPT, ignore_eos=True).deltas():
            if generator.rank == int(os.environ["DYING"]):
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
