"""How each family of models marks its reasoning in the text of an answer."""

import dataclasses
import re

# Maps each marker that ends reasoning to the tag that opens it.
KNOWN_MARKERS = {"</think>": "<think>", "</seed:think>": "<seed:think>", "[/THINK]": "[THINK]"}
MAX_MARKER_LENGTH = 256

_THOUGHT, _END_OF_THOUGHT = "<|channel>thought\n", "<channel|>"  # Gemma 4's

REASONING_TAGS = (*KNOWN_MARKERS, *KNOWN_MARKERS.values(), _THOUGHT, _END_OF_THOUGHT)
"""The tags that may stand in the text of an earlier answer, where templates look for them."""

# The markers of gpt-oss's channels.
_ASSISTANT, _END = "<|start|>assistant", "<|end|>"
NEXT_MESSAGE = _END + _ASSISTANT
_ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
_HEADER = re.compile(rf"(?:^|{re.escape(_ASSISTANT)})(.{{0,256}}?)<\|message\|>")


def before(marker: str, text: str, final: bool = False) -> str:
    """The text before the marker. Unless it is `final`, a partial marker at its end is cut."""
    text, found, _ = text.partition(marker)
    begun = (n for n in range(1, len(marker)) if text.endswith(marker[:n]))
    return text if found or final else text[: len(text) - max(begun, default=0)]


def without_opening_tag(reasoning: str) -> str:
    """Strips the opening tag, such as `<think>`, that the model may have generated itself."""
    for tag in KNOWN_MARKERS.values():
        if reasoning.lstrip().startswith(tag):
            return reasoning.partition(tag)[2]
    return reasoning


@dataclasses.dataclass(frozen=True)
class Reasoning:
    """How an answer's reasoning is marked.

    Attributes:
        end: The marker that ends the reasoning.
        opening: The text with which the model must start in order to reason. A guide forces it.
        binding: A prefix of `end` after which a guide forces the rest of it; empty for none.
    """

    end: str
    opening: str = ""
    binding: str = ""

    def split(self, text: str) -> tuple[str, int | None]:
        """The reasoning so far, and where the answer starts once that is known."""
        if not self.opening.startswith(text[: len(self.opening)]):
            return "", 0
        reasoning, marker, answer = text.partition(self.end)
        if self.end in KNOWN_MARKERS:
            # The model's own tag, and the blank line after the marker, belong to neither part.
            reasoning, answer = without_opening_tag(reasoning), answer.lstrip("\n")
        return reasoning[len(self.opening) :], len(text) - len(answer) if marker else None

    def settled(self, text: str) -> str:
        """The reasoning so far in an unfinished text, less what may start a tag or marker."""
        if KNOWN_MARKERS.get(self.end, "").startswith(text.lstrip()):
            return ""
        reasoning, start = self.split(text)
        return before(self.binding or self.end, reasoning) if start is None else reasoning

    def decided(self, text: str) -> int:
        """How many characters certainly precede the answer, in a text where it has not begun."""
        return len(text) if text.startswith(self.opening) else 0


class _Channels(Reasoning):
    """gpt-oss's format, a series of messages whose headers name a channel.

    The answer is the first message that is not analysis. Only a tool call keeps its header.
    """

    def split(self, text: str) -> tuple[str, int | None]:
        thoughts: list[str] = []
        for header in _HEADER.finditer(text):
            if "to=" in header[1]:
                return "\n".join(thoughts), header.start(1)
            if "analysis" not in header[1]:
                return "\n".join(thoughts), header.end()
            thoughts.append(text[header.end() :].partition(_END)[0])
        return "\n".join(thoughts), None

    def decided(self, text: str) -> int:
        earlier, start, message = text.rpartition(_ASSISTANT)
        return len(text) if "<|message|>" in message else len(earlier + start)


def template_reasoning(template: str, prompt: str, thinking: bool, calls: bool) -> Reasoning | None:
    """The template's reasoning format, if the answer will start with reasoning.

    Args:
        calls: Whether the answer may be a call of a tool.
    """
    if "<|channel|>" in template and prompt.endswith(_ASSISTANT):
        # With tools, the marker ends before the next header, since their grammar picks the channel.
        return _Channels(NEXT_MESSAGE + FINAL * (not calls), _ANALYSIS, _END)
    if _END_OF_THOUGHT in template and (thinking or prompt.endswith(_THOUGHT)):
        return Reasoning(_END_OF_THOUGHT, "" if prompt.endswith(_THOUGHT) else _THOUGHT)
    for marker, opening in KNOWN_MARKERS.items():
        if marker in template and (thinking or prompt.rstrip().endswith(opening)):
            return Reasoning(marker)
    return None


def begun_reasoning(answer: str) -> Reasoning | None:
    """The format of any reasoning that an unfinished answer has opened and not closed."""
    for marker, opening in {**KNOWN_MARKERS, _END_OF_THOUGHT: _THOUGHT}.items():
        if answer.rfind(opening) > answer.rfind(marker):
            return Reasoning(marker)
    return None


def is_closed(prompt: str, reasoning: Reasoning) -> bool:
    """Whether the prompt has ended the reasoning already. A marker further back does not count."""
    if isinstance(reasoning, _Channels) or reasoning.end.isspace():
        return False
    return prompt.rstrip().endswith(reasoning.end.rstrip())
