"""From a conversation to token ids, through a target's chat template."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.text.abilities import Abilities, abilities_of
from ddtree_jax.text.control_tokens import control_tokens_of, new_mark
from ddtree_jax.text.conversation import (
    SYSTEM_ROLES,
    Message,
    conversation_of,
    functions_of,
    is_answer,
    question_of,
)
from ddtree_jax.text.reasoning import KNOWN_MARKERS
from ddtree_jax.text.rewriting import GOES_ON, CallSpelling, one_answer_a_turn, rewritten
from ddtree_jax.text.tokenizer import Tokenizer
from ddtree_jax.text.tool_results import paired

_END_OF_TEXT = new_mark()


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation, with the settings that determine its prompt.

    Attributes:
        messages: Normalised by `conversation_of`, with each tool result after its call.
        functions: The description of each tool that the model may call.
        thinking: None leaves the choice to the template.
        options: More variables for the template.
    """

    tokenizer: Tokenizer
    spelling: CallSpelling
    messages: Sequence[Message]
    functions: Sequence[Mapping[str, Any]]
    thinking: bool | None
    options: Mapping[str, Any] | None

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        spelling: CallSpelling,
        prompt: str | Sequence[Any],
        system: str | None = None,
        thinking: bool | None = False,
        functions: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] | None = None,
    ) -> "Chat":
        """Normalises a prompt.

        `system` is used only if the prompt has no system message. `functions`, if given, replace
        the prompt's own tools.
        """
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [dict(message) for message in conversation_of(given)]
        own = functions_of(messages[0].pop("tools", None))
        for message in messages:
            if message["role"] == "developer" and "developer" not in tokenizer.template_source:
                message["role"] = "system"
        if system is not None and messages[0]["role"] not in SYSTEM_ROLES:
            messages.insert(0, {"role": "system", "content": system})
        control_tokens_of(tokenizer).check_size(str([messages, functions or own, options]))
        abilities = abilities_of(tokenizer, has_tools=bool(functions or own))
        ordered = paired(messages, abilities.call_id, one_call=not abilities.several_calls)
        ordered = one_answer_a_turn(ordered, abilities)
        return cls(tokenizer, spelling, ordered, functions or own, thinking, options)

    def prompt_ids(self) -> list[int]:
        """The conversation without the answers at its end, and the header of a new answer."""
        question = question_of(self.messages)
        return self.ids(question) if question else []

    def continued_ids(self) -> list[int]:
        """The conversation up to the last character of its last message, which is an answer."""
        *earlier, last = self.messages
        if not is_answer(last) or "tool_calls" in last:
            raise InputError(
                "continue_final_message needs a last message of the assistant's, with no tool "
                "calls; add one, or drop the setting"
            )
        if ids := self.reasoned_ids(self.messages):
            return ids
        unfinished = {**last, "content": last["content"] + _END_OF_TEXT}
        text, found, _ = self._text([*earlier, unfinished], answered=True).partition(_END_OF_TEXT)
        if not found:
            raise InputError("the chat template leaves out the message that is to be continued")
        return control_tokens_of(self.tokenizer).encode(text)

    def reasoned_ids(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a conversation whose last answer opens with the template's reasoning tag.

        That answer is appended verbatim, because the template would strip or reformat its
        reasoning. The result is empty if the answer has no such tag.
        """
        control, source = control_tokens_of(self.tokenizer), self.tokenizer.template_source
        answer = control.escape_message(messages[-1])["content"].lstrip()
        openings = (opening for end, opening in KNOWN_MARKERS.items() if end in source)
        if not (opening := next(filter(answer.startswith, openings), "")) or len(messages) < 2:
            return []
        prompt = dataclasses.replace(self, thinking=True)._text(messages[:-1], answered=False)
        # A template may open the reasoning itself, and may close it at once.
        start, found, rest = prompt.rpartition(opening)
        is_opened = found and rest.strip() in ("", *KNOWN_MARKERS)
        return control.encode((start if is_opened else prompt) + answer)

    def ids(self, messages: Sequence[Message], answered: bool = False) -> list[int]:
        """The ids of these messages, with the generation prompt unless they are `answered`."""
        return control_tokens_of(self.tokenizer).encode(self._text(messages, answered))

    @property
    def _abilities(self) -> Abilities:
        return abilities_of(self.tokenizer, has_tools=bool(self.functions))

    def _text(self, messages: Sequence[Message], answered: bool) -> str:
        if not (self._abilities.plain and _is_plain(messages)):
            self._check_none_is_lost(messages, answered)
        return self._render(messages, answered)

    def _render(self, messages: Sequence[Message], answered: bool) -> str:
        control = control_tokens_of(self.tokenizer)
        messages, tools = rewritten(
            [control.escape_message(message) for message in messages],
            control.escape(self.functions),
            self._abilities,
            self.spelling,
        )
        options = control.escape(self.options)
        text = self.tokenizer.render_chat(messages, self.thinking, answered, tools, options)
        return text.replace(GOES_ON + self._abilities.stray_end, "").replace(GOES_ON, "")

    def _check_none_is_lost(self, messages: Sequence[Message], answered: bool) -> None:
        """Refuses a conversation from which the template would drop a message.

        It renders placeholders for the texts, since a template may trim or quote the real ones.
        """
        stand_ins = [
            {**message, "content": f"{_END_OF_TEXT}x{number}x"} if message["content"] else message
            for number, message in enumerate(messages)
        ]
        text = self._render(stand_ins, answered)
        for message in stand_ins:
            # Text beside a call may count as reasoning, which templates drop from past turns.
            if message["content"] not in text and "tool_calls" not in message:
                raise InputError(
                    f"the chat template leaves out a message with the role {message['role']!r}; "
                    "give it another role or place"
                )


def _is_plain(messages: Sequence[Message]) -> bool:
    """Whether user and assistant messages alternate, after at most one system message."""
    roles = [message["role"] for message in messages]
    roles = roles[1:] if roles[0] == "system" else roles
    return set(roles[::2]) == {"user"} and set(roles[1::2]) <= {"assistant"}
