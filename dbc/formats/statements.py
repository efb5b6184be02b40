"""Cut DBC text into statements, accepting the loose spellings that real files have.

Whatever matches no pattern comes out as a `broken` statement that ends before the next line with
a keyword, so one slip never swallows what follows it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_PARTS = {
    "<id>": r"(?:0x[0-9a-f]{1,8}|[0-9]{1,10})\b",
    "<int>": r"[0-9]{1,6}+",
    "<real>": r"[-+]?(?:[0-9]{1,400}+(?:\.[0-9]{0,400}+)?|\.[0-9]{1,400}+)(?:e[-+]?[0-9]{1,4})?",
    "<name>": r'[^\s:;,"]++',
    "<text>": r'"(?>\\"|[^"])*+"',
    "<line>": r'"(?>\\"|[^"\n])*+"',
    "<value>": r'(?:"(?>\\"|[^"\n])*+"(?=\s*+;)|"[^"]*+"|[^\s;"]++)',
    "<end>": r"(?:\s*+(?P<semicolon>;)|(?=[^\S\n]*+(?:\n|\Z)))",
    "~": r"[^\S\n]*+",
    " ": r"\s*+",
}
_GRAMMAR = {
    "VERSION": r"[^\n]*",
    "NS_": r"~:?(?: [A-Z_]++(?=[^\S\n]*+\n|(?>[^\S\n]++[A-Z_]++)++~\n))*",
    "BS_": r"~:?~(?P<rate>[0-9]{0,9})[^\n]*",
    "BU_": r"~:?(?P<names>[^\n]*(?:\n[^\S\n]++(?![A-Z]++_\s)\w++~(?=\n))*)",
    "BO_": r" (?P<id><id>)~(?P<name>[^:\n]*+):~(?P<length><id>)(?P<senders>[^\n]*?)(?=\sSG_\s|\n|\Z)",
    "SG_": r" (?P<name>[^:\n]++):~(?P<start><int>)~\|~(?P<length><int>)~@~(?P<order>[01])~(?P<sign>[-+])"
    r"~\(~(?P<scale><real>)~,~(?P<offset><real>)~\)~(?:\[~(?P<low><real>)~\|~(?P<high><real>)~\])?"
    r"~(?P<unit><line>)?(?P<receivers>[^\n\"\[]*+)(?=\n|\Z)",
    "BO_TX_BU_": r" (?P<id><id>) :(?P<senders>[^;\n]*+)<end>",
    "CM_": r" (?:BO_ (?P<id><id>)|SG_ (?P<signal_id><id>) (?P<signal><name>)"
    r"|BU_ (?P<node><name>)|EV_ <name>)? "
    r"(?P<text><line>|<text>(?=\s*+;))<end>",
    "VAL_": r" (?P<id><id>)? (?P<name><name>)(?P<pairs>(?> <real> <line>)*+)<end>",
    "SIG_VALTYPE_": r" (?P<id><id>) (?P<name><name>) :? (?P<type>[012])<end>",
    "SG_MUL_VAL_": r" (?P<id><id>) (?P<name><name>) (?P<selector><name>)"
    r"(?P<ranges>(?> <int> - <int>~,?)++)<end>",
    "BA_DEF_": r' (?P<scope>(?:BO|SG|BU|EV)_)? "(?P<name>[^"\n]*+)" (?P<type>[a-z]++)'
    r"(?P<labels>(?> <line>(?: ,)?)*+)[^;\n\"]*+<end>",
    "BA_DEF_REL_": r' (?P<scope>BU_\w++)? "(?P<name>[^"\n]*+)" (?P<type>[a-z]++)'
    r"(?P<labels>(?> <line>(?: ,)?)*+)[^;\n\"]*+<end>",
    "BA_DEF_DEF_": r' "(?P<name>[^"\n]*+)"~(?P<value><value>)<end>',
    "BA_DEF_DEF_REL_": r' "(?P<name>[^"\n]*+)"~(?P<value><value>)<end>',
    "BA_": r' "(?P<name>[^"\n]*+)" (?>BO_ (?P<id><id>)|SG_ (?P<signal_id><id>) (?P<signal><name>)'
    r"|BU_ (?P<node><name>)|EV_ (?P<variable><name>))?+~(?P<value><value>)<end>",
    "BA_REL_": r' "(?P<name>[^"\n]*+)" (?P<relation>BU_\w++) (?P<node><name>) '
    r"(?:SG_ (?P<id><id>) (?P<signal><name>)|(?P<subject><name>))~(?P<value><value>)<end>",
    **dict.fromkeys(
        ("VAL_TABLE_", "EV_", "ENVVAR_DATA_", "SIG_GROUP_", "SGTYPE_", "SIG_TYPE_REF_", "CAT_DEF_", "CAT_"),
        r'(?><line>|[^;\n"])*+<end>',
    ),
}


def _compile(pattern: str) -> re.Pattern[str]:
    expanded = re.sub(r"(?<!\?P)<\w+>|[~ ]", lambda part: _PARTS[part[0]], pattern)
    return re.compile(expanded, re.IGNORECASE)


_PATTERNS = {keyword: _compile(pattern) for keyword, pattern in _GRAMMAR.items()}
_KEYWORDS = "|".join(sorted(_GRAMMAR, key=len, reverse=True))
_GAP = re.compile(r"(?>[\s\x1a]++|//[^\n]*+)*+")
_KEYWORD = re.compile(rf"(?:{_KEYWORDS})(?![a-z_])", re.IGNORECASE)
_NEXT_STATEMENT = re.compile(rf"\n[^\S\n]*+(?:{_KEYWORDS})(?![a-z_])|\Z", re.IGNORECASE)


class Statement(NamedTuple):
    keyword: str  # empty for stray text
    line: int
    text: str
    fields: dict[str, str]  # an optional part that is absent is empty
    broken: bool = False


def statements(text: str) -> Iterator[Statement]:
    at, counted, line = 0, 0, 1
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        line += text.count("\n", counted, at)
        counted = at
        start = _KEYWORD.match(text, at)
        keyword = start[0].upper() if start and start[0].isascii() else ""
        if start and keyword and (match := _PATTERNS[keyword].match(text, start.end())):
            yield Statement(keyword, line, text[at : match.end()], match.groupdict(""))
        else:
            match = _NEXT_STATEMENT.search(text, at)
            assert match
            yield Statement(keyword, line, text[at : match.start()], {}, broken=True)
        at = match.start() if match.re is _NEXT_STATEMENT else match.end()


def integer(text: str) -> int:
    return int(text, 16 if text.lower().startswith("0x") else 10)


def real(text: str) -> float:
    return int(text) if text.lstrip("+-").isdigit() and len(text) < 40 else float(text)


def unquote(text: str) -> str:
    return text[1:-1].replace('\\"', '"') if text.startswith('"') else text


def quoted(text: str) -> str:
    """A backslash at the end would escape the closing quotation mark, so a space follows it."""
    escaped = re.sub(r'\\*"', r'\\"', text)
    return f'"{escaped} "' if escaped.endswith("\\") else f'"{escaped}"'
