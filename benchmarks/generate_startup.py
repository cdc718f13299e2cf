"""In a new process: from opening a checkpoint with `warm=True` to its first token.

Its argument is `Generator`'s, as JSON. The model must have generate_checkpoints.py's tokenizer.
"""

import json
import sys
import time

import checkout  # noqa: F401
from generate_checkpoints import text_of

sys.modules["torch"] = None  # as in `fusewright generate`

from fusewright import Generator, passes  # noqa: E402
from fusewright.llm import generator as module  # noqa: E402
from fusewright.llm.plans import Plans  # noqa: E402
from fusewright.llm.runner import StepRunner  # noqa: E402
from fusewright.runtime.targets import Target  # noqa: E402

spans = {}


def watch(owner, attribute, name):
    function = getattr(owner, attribute)

    def timed(*arguments, **options):
        begun = time.perf_counter() - start
        try:
            return function(*arguments, **options)
        finally:
            spans.setdefault(name, []).append((begun, time.perf_counter() - start))

    setattr(owner, attribute, timed)


watch(Target, "open", "opening the device")
watch(module, "open_decoder", "transformers, the config and the vectors")
watch(module, "open_text", "the tokenizer")
watch(Generator, "_load", "reading the weights and the tokenizer")
watch(Plans, "compile", "finding the plans")
watch(Plans, "_load", "loading the plans and the weights")
watch(StepRunner, "warm", "running each plan")
watch(passes, "plan", "COMPILING")

start = time.perf_counter()
generator = Generator(**json.loads(sys.argv[1]), warm=True)
next(generator.stream(text_of(range(64)), chat=False))
print(f"  start-up: {time.perf_counter() - start:.2f} s to the first token, without PyTorch")
for name, each in spans.items():
    total = sum(end - begun for begun, end in each)
    print(f"    {name:42}{total:6.2f} s, from {each[0][0]:.2f} to {each[-1][1]:.2f}")
assert "COMPILING" not in spans, "the cache of plans was not filled"

plans = generator._engine.plans
made, sizes = set(plans.made), plans.sizes
lengths = [1, 2, *(blocks * sizes.page + 1 for blocks in sizes.prompts), 3000]
for rows in (3, sizes.sequences + 1):
    sized = [*lengths, *[5] * rows][:: 1 if rows == 3 else -1][: max(rows, len(lengths))]
    prompts = [text_of([n, *[rows] * (size - 1)]) for n, size in enumerate(sized)]
    generator.generate(prompts, chat=False, max_tokens=3, temperature=float(rows > 3))
assert set(plans.made) == made, "a plan was made after the start"
print(f"    {len(made)} plans; other lengths and batches made no more")
