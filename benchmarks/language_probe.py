"""Loads a language model in a fresh Linux process, and answers with one token.

It prints the MB that this added to the imports, less the cache, the seconds that it took, and the time at its end.
"""

import json
import sys
import time

import jinja2.sandbox  # noqa: F401
import tokenizers  # noqa: F401
from probe import megabytes

from exact8 import LanguageModel

if __name__ == "__main__":
    baseline, start = megabytes("VmRSS"), time.time()
    model = LanguageModel(sys.argv[1])
    model.chat("What is the capital of France?", max_tokens=1).read()  # Its context is gone after this.
    print(json.dumps([megabytes("VmRSS") - baseline, time.time() - start, time.time()]))
