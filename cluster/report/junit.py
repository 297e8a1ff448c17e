"""The history as JUnit XML: a suite for each scenario, and a case for each step that ran."""

from collections.abc import Iterable
from xml.etree import ElementTree

from cluster.events import Event
from cluster.report.summary import describe_failure, printable, summarize


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {key: printable(str(value)) for key, value in attributes.items()})
    element.text = printable(text) or None
    return element


def to_junit(events: Iterable[Event]) -> str:
    root = ElementTree.Element("testsuites")
    for scenario in summarize(events):
        steps, errors, file = scenario.steps, int(scenario.error is not None), scenario.file
        counts = {"tests": len(steps) + errors, "failures": sum(bool(step.failure) for step in steps), "errors": errors}
        suite = _add(root, "testsuite", "", name=file, time=f"{scenario.seconds:.3f}", **counts)
        for step in steps:
            name = f"{step.number}: {step.summary}"
            case = _add(
                suite, "testcase", classname=file, name=name, file=file, line=step.line, time=f"{step.seconds:.4f}"
            )
            if step.failure:
                _add(case, "failure", describe_failure(file, step), message=step.failure.reason.partition("\n")[0])
                _add(case, "system-err", "\n".join(f"{task}:\n{log}" for task, log in step.failure.logs.items()))
        if scenario.error is not None:
            case = _add(suite, "testcase", classname=file, name="cluster")
            _add(case, "error", scenario.error, message=scenario.error.partition("\n")[0])
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
