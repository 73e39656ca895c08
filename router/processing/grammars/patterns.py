"""Rewrites a JavaScript or Python regular expression for llguidance, which has no look-arounds or back-references."""

import re
from dataclasses import dataclass, field

_LONGEST_PATTERN = 10_000
_LONGEST_COPY = 64  # of a group, in place of a reference to it
_LONGEST_EXCLUSION = 32
_ANY = r"[\s\S]"

_FLAGS = re.compile(r"\(\?[a-z-]+\)")
_CHARACTER = r"\\[pPux]\{[\w=]+\}|\\u\w{4}|\\x\w\w|\\.|\[\^?(?:\\.|[^\]\\])*\]?"
_BACK_REFERENCE = r"\\([1-9])|\\k<(\w+)>|\(\?P=(\w+)\)"
_OPENING = r"\((?:\?(?:<?[=!]|P?<\w+>|[a-z-]*:|>))?"
_COUNT = r"\{(?:\d+(?:,\d*)?|,\d+)\}"
_TOKEN = re.compile(f"{_BACK_REFERENCE}|{_CHARACTER}|{_FLAGS.pattern}|{_OPENING}|{_COUNT}|.", re.DOTALL)
_ONE_CHARACTER = re.compile(rf"{_CHARACTER}|[^.*+?(){{}}|^$]")
_SPELLINGS = {
    **{r"\A": "^", r"\Z": "$", r"\z": "$", r"\B": "", r"\0": r"\x00", r"\<": "<", r"\>": ">"},
    **{"{": r"\{", "[^]": _ANY, "(?>": "(?:"},
}
_SPELLINGS_IN_CLASS = {"[": r"\[", r"\0": r"\x00", r"\<": "<", r"\>": ">"} | {rf"\{c}-": rf"\{c}\-" for c in "dsw"}
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


@dataclass
class _Group:
    opening: str
    branches: list[list["str | _Group"]] = field(default_factory=lambda: [[]])
    anchors: set[str] = field(default_factory=set)
    """Which of ^ and $ are anywhere inside it."""
    text: str = ""
    """The group without its anchors, word boundaries and look-arounds."""


_Branch = list[str | _Group]


def plain_patterns(pattern: str) -> list[str]:
    """Returns patterns that a string must all match. The first is the given one, less what llguidance lacks.

    The others stand for the look-arounds at its start and end. A malformed pattern is left for llguidance to report.
    """
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    root = _parse(pattern.removeprefix(flags)) if len(pattern) <= _LONGEST_PATTERN else None
    if root is None:
        return [pattern]
    match root.branches:
        case [[_Group("(?=" | "(?!"), *_] as only]:  # meant for the whole string, as rules for a password are
            only.insert(0, "^")
    conditions = _edge_conditions(root.branches[0]) if len(root.branches) == 1 else []
    return [flags + each for each in ("|".join(map(_anchored, root.branches)), *conditions)]


def _parse(pattern: str) -> _Group | None:
    stack, captures, count = [_Group("")], dict[str, _Group](), 0
    for found in _TOKEN.finditer(pattern):
        token, group = _SPELLINGS.get(found[0], found[0]), stack[-1]
        if found.lastindex:  # a back-reference may match whatever its group could
            copy = captures.get(found[found.lastindex], _Group("")).text
            group.branches[-1].append(copy if 0 < len(copy) <= _LONGEST_COPY else f"(?:{_ANY}*)")
        elif token.startswith("(") and not token.endswith(")"):
            stack.append(_Group(token))
            if token == "(" or token.endswith(">"):
                count += 1
                captures[str(count)] = captures[token.strip("(?>").removeprefix("P<").lstrip("<")] = stack[-1]
        elif token == ")":
            if len(stack) == 1:
                return None
            stack.pop()
            if group.opening not in _LOOK_AROUNDS:
                opening = group.opening if group.opening.endswith(":") else "(?:"
                group.text = f"{opening}{'|'.join(map(_text, group.branches))})"
                group.anchors = set().union(*map(_anchors, group.branches))
            stack[-1].branches[-1].append(group)
        elif token == "|":
            group.branches.append([])
        else:
            group.branches[-1].append(_respelled(token))
    return stack[0] if len(stack) == 1 else None


def _respelled(token: str) -> str:
    if token.startswith("[") and "[:" not in token and "&&" not in token:
        return "[" + re.sub(r"\\[dsw]-|\\.|\[", lambda found: _SPELLINGS_IN_CLASS.get(found[0], found[0]), token[1:])
    return token.replace("{,", "{0,")


def _text(branch: _Branch) -> str:
    return "".join(
        each.text if isinstance(each, _Group) else "" if each in ("^", "$", r"\b") else each for each in branch
    )


def _anchors(branch: _Branch) -> set[str]:
    return set().union(*(each.anchors if isinstance(each, _Group) else {each} & {"^", "$"} for each in branch))


def _anchored(branch: _Branch) -> str:
    """Returns a branch with its anchors moved to its ends, the only places where llguidance takes them."""
    anchors = _anchors(branch)
    start = "^" if "^" in anchors else rf"^(?:{_ANY}*\W)?" if branch[:1] == [r"\b"] else ""
    end = "$" if "$" in anchors else rf"(?:\W{_ANY}*)?$" if branch[-1:] == [r"\b"] else ""
    return start + _text(branch) + end


def _edge_conditions(branch: _Branch) -> list[str]:
    """Returns patterns for the look-aheads that follow a leading ^, and for a look-behind before a final $."""
    conditions: list[str] = []
    for each in branch[1:] if branch[:1] == ["^"] else []:
        if not isinstance(each, _Group) or each.opening not in ("(?=", "(?!"):
            break
        if each.opening == "(?=":
            conditions.append("|".join(_anchored(["^", *option]) for option in each.branches))
        else:
            conditions += [_not_starting_with(option) for option in each.branches]
    match branch[-2:]:
        case [_Group("(?<!", [[str(last)]]), "$"] if _ONE_CHARACTER.fullmatch(last):
            conditions.append(f"^(?:{_ANY}*{_other_than(last)})?$")
        case [_Group("(?<=", options), "$"]:
            conditions.append("|".join(_anchored([*option, "$"]) for option in options))
    return [each for each in conditions if each]


def _not_starting_with(branch: _Branch) -> str:
    """Returns a pattern for the strings whose start does not match the branch, or "" unless it is of a usual kind."""
    tokens = [each if isinstance(each, str) else "(" for each in branch if each != "^"]
    match tokens:
        case [one, "*" | "+", "$"] if _ONE_CHARACTER.fullmatch(one):
            return _other_than(one)
        case [".", "*", one] if _ONE_CHARACTER.fullmatch(one):
            return f"^{_other_than(one)}*$"
        case [".", "*", one, again] if again in (one, "{2}", "{2,}") and _ONE_CHARACTER.fullmatch(one):
            return f"^(?:{one}?{_other_than(one)})*{one}?$"
    whole = tokens[-1:] == ["$"]
    word = tokens[:-1] if whole else tokens
    if not tokens or len(word) > _LONGEST_EXCLUSION or not all(map(_ONE_CHARACTER.fullmatch, word)):
        return ""
    rest = f"{_ANY}+" if whole else ""
    for one in reversed(word):
        rest = f"(?:{_other_than(one)}{_ANY}*{f'|{one}{rest}' if rest else ''})?"
    return f"^{rest}$"


def _other_than(character: str) -> str:
    return f"[^{character if len(character) > 1 else re.escape(character)}]"
