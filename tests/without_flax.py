"""Runs the example of every pure function, and fails if Flax was loaded or an example was wrong."""

import doctest
import sys

import jaxreg

runner = doctest.DocTestRunner()
for name in jaxreg.__all__:
    value = getattr(jaxreg, name)
    if value.__module__.startswith("jaxreg."):
        for example in doctest.DocTestFinder().find(value, name, globs={}):
            runner.run(example)
assert runner.tries > 30 and not runner.failures
assert not sys.modules.get("flax")
print(runner.tries, "examples ran without Flax")
