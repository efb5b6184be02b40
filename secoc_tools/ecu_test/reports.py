"""The results as JUnit XML, and as a page with each test's frames."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from xml.etree import ElementTree

from dbc.errors import printable
from secoc_tools.ecu_test.campaign import Result

_STYLE = (
    "body{font:15px/1.5 sans-serif;max-width:70em;margin:2em auto;padding:0 1em}"
    "summary{cursor:pointer}details{border-top:1px solid #ccc;padding:.4em 0}"
    "td{font:13px monospace;padding-right:1.5em;overflow-wrap:anywhere}"
    ".passed{color:#17692c}.failed{color:#b3261e}.skipped{color:#666}"
)


def summary(results: Sequence[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    seconds = sum(result.seconds for result in results)
    return (
        "".join(f"{counts[each]} {each}, " for each in ("passed", "failed", "skipped"))
        + f"in {seconds:.0f} s"
    )


def as_junit(node: str, results: Sequence[Result]) -> bytes:
    counts, node = Counter(result.verdict for result in results), printable(node)
    totals = {"tests": len(results), "failures": counts["failed"], "errors": 0, "skipped": counts["skipped"]}
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", {key: str(n) for key, n in totals.items()}, name=node)
    for result in results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=node, name=result.name, time=f"{result.seconds:.3f}"
        )
        if result.verdict != "passed":
            tag = "failure" if result.verdict == "failed" else "skipped"
            ElementTree.SubElement(case, tag, message=printable(result.text)).text = result.title
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, "utf-8", xml_declaration=True))


def as_page(node: str, message: str, results: Sequence[Result]) -> bytes:
    title = escape(printable(f"{node}, tested with {message}"))
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    ]
    parts.append(f"<h1>{title}</h1><p>{summary(results)}. Open a test to see its frames.</p>")
    for result in results:
        text = f" <i>{escape(printable(result.text))}</i>" if result.text else ""
        parts.append(
            f"<details{' open' * (result.verdict == 'failed')}><summary><b class={result.verdict}>"
            f"{result.verdict}</b> {escape(result.title)}{text}</summary><table>"
        )
        for line in result.lines:
            cells = f"{line.seconds:.3f}", line.sender, line.frame, printable(line.remark)
            parts.append(f"<tr>{''.join(f'<td>{escape(cell)}' for cell in cells)}")
        parts.append("</table></details>")
    return "\n".join(parts).encode()
