"""Mutation-test the targets. Each mutant must make a test fail, unless survivors.txt says why it cannot.

python -m tools.mutation [SOURCE...]
"""

import ast
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import types
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from multiprocessing.sharedctypes import RawValue
from pathlib import Path

import coverage
import pytest
from _pytest.runner import runtestprotocol

from tools.mutation.mutants import mutants
from tools.mutation.targets import TARGETS

LEAST_KILLED = 0.95
BLOCKED_SECONDS = 30  # a mutant that waits for a lock uses no CPU
LISTED = Counter(
    line.strip()
    for line in Path(__file__).with_name("survivors.txt").read_text().splitlines()
    if line.startswith(" ")
)


def code_objects(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from code_objects(constant)


def in_forks(work, jobs):
    """On every core. The forks share the collected tests, which cannot be pickled."""
    in_forks.work = work
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        yield from pool.imap_unordered(_do_job, jobs)


def _do_job(job):
    return in_forks.work(job)


class Mutator:
    """A pytest plug-in. Tests are collected once, and each mutant runs those that reach it, in a fork."""

    def __init__(self, sources):
        self.sources, self.tests = sources, {}
        self.total, self.survivors = 0, Counter()
        self._reached_by, self._seconds = defaultdict(set), {}
        self._is_mutated = False

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            pytest.exit("some tests cannot be collected")
        session.config._tmp_path_factory.getbasetemp()  # or each fork would empty it
        self.tests = {item.nodeid: item for item in session.items}
        for reached_by, seconds in in_forks(self.trace, {item.path for item in session.items}):
            self._seconds |= seconds
            for place, tests in reached_by.items():
                self._reached_by[place].update(tests)
        for source, total, survivors in in_forks(self.mutate, self.sources):
            print(f"{source}: {total - len(survivors)} of {total}", flush=True)
            self.total += total
            self.survivors.update(survivors)
        return True

    def trace(self, test_file):
        """Which tests reach each line, and what CPU each takes."""
        tracer, seconds = coverage.Coverage(data_file=None, include=self.sources, config_file=False), {}
        tracer.set_option("run:disable_warnings", ["no-data-collected"])
        tests = [test for test in self.tests.values() if test.path == test_file]
        with tracer.collect():
            for test, following in pairwise([*tests, None]):
                tracer.switch_context(test.nodeid)
                began = time.process_time()
                if any(report.failed for report in runtestprotocol(test, log=False, nextitem=following)):
                    raise RuntimeError(f"{test.nodeid} fails with no mutant")
                seconds[test.nodeid] = time.process_time() - began
        reached_by = {
            (source, line): names
            for source in self.sources
            if tests[0].nodeid.partition("::")[0] in TARGETS[source]
            for line, names in tracer.get_data().contexts_by_lineno(os.path.abspath(source)).items()
        }
        return reached_by, seconds

    def mutate(self, source):
        path, tree = os.path.abspath(source), ast.parse(Path(source).read_text())
        gc.unfreeze()  # or `get_objects` would leave out all that the tests have imported
        functions = [
            f for f in gc.get_objects() if type(f) is types.FunctionType and f.__code__.co_filename == path
        ]
        gc.freeze()
        names = Counter(f"{source} {change}" for _, change in mutants(tree))
        survivors, kills = [], Counter()
        for lines, change in mutants(tree):
            name = f"{source} {change}"
            if LISTED[name] >= names[name]:  # to show that it survives would take every test
                survivors.append(name)
                continue
            reaching = set().union(*(self._reached_by[source, line] for line in lines)) & self.tests.keys()
            tests = sorted(reaching, key=lambda test: self._seconds[test] / (1 + 4 * kills[test]))
            try:
                module = compile(ast.fix_missing_locations(tree), path, "exec")
            except SyntaxError:  # it has removed what a `nonlocal` names
                continue
            if killer := self.first_to_fail(tests, functions, module):
                kills[killer] += 1
                continue
            survivors.append(name)
            if survivors.count(name) > LISTED[name]:
                print(f"line {lines[-1]}: {name}", flush=True)
        module = compile(tree, path, "exec")
        if test := self.first_to_fail(list(kills), functions, module):
            raise RuntimeError(f"{test} depends on the order of tests, so its kills mean nothing")
        return source, names.total(), survivors

    def first_to_fail(self, tests, functions, module):
        running = RawValue("i")
        if child := os.fork():
            _, status = os.waitpid(child, 0)
            with suppress(ProcessLookupError):  # a test that ends at once leaves its hub running
                os.killpg(child, signal.SIGKILL)
            return tests[running.value] if status else None
        try:
            os.setpgid(0, 0)
            gc.disable()
            self._is_mutated = True
            codes = {(code.co_qualname, code.co_firstlineno): code for code in code_objects(module)}
            for function in functions:
                function.__code__ = codes[function.__code__.co_qualname, function.__code__.co_firstlineno]
            for running.value, (test, following) in enumerate(pairwise([*tests, None])):
                # Of CPU, and with time to spare, so that a busy machine kills nobody.
                signal.setitimer(signal.ITIMER_VIRTUAL, 2 * self._seconds[test] + 1)
                signal.alarm(BLOCKED_SECONDS)
                runtestprotocol(self.tests[test], log=False, nextitem=self.tests.get(following))
            os._exit(0)
        finally:
            os._exit(1)  # a fork that returned would remove the folder that the others use

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call):
        if self._is_mutated and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            os._exit(1)  # sooner than pytest could describe it


def main(sources):
    mutator, tests = Mutator(sources), sorted({test for source in sources for test in TARGETS[source]})
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder  # and its temporary files
        options = ["-q", "-s", "-p", "no:xdist", "-p", "no:cacheprovider", "--timeout=0"]
        if status := pytest.main([*options, "--basetemp", f"{folder}/tests", *tests], [mutator]):
            return status
    for line in sorted(LISTED - mutator.survivors):
        if line.split()[0] in sources:
            print(f"listed, but is no survivor: {line}")
    killed = mutator.total - mutator.survivors.total()
    print(f"{killed} of {mutator.total} mutants killed ({killed / mutator.total:.1%})")
    return killed < LEAST_KILLED * mutator.total or not mutator.survivors <= LISTED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(TARGETS)))
