"""What a client wrote, as the tokens that the model reads."""

from dataclasses import dataclass, replace

from kvbaton_core.errors import invalid
from router.processing.chat import Chat
from router.processing.parsers.markup import Markup
from router.processing.tokenizer import PromptTokenizer, check_length


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    chat: Chat | None
    """Checked."""
    markup: Markup


def chat_prompt(given: Chat, tokenizer: PromptTokenizer, context: int) -> Prompt:
    chat = given.checked()
    if chat.continue_final_message and chat.must_call:
        raise invalid("tool_choice cannot require a call while the last message is being continued")
    arguments = (call.arguments for message in chat.messages for call in message.tool_calls)
    check_length(sum(len(each) for each in arguments if isinstance(each, str)), context)  # before they are parsed
    text, thought = tokenizer.template.render(chat)
    calls = tokenizer.template.call_format if chat.tools else None
    markup = Markup(thought, calls, frozenset(tool.name for tool in chat.callable_tools))
    hidden = {id_: marker for marker, id_ in tokenizer.special_marker_ids.items() if marker in markup.markers}
    tokens = tokenizer.encode(text, context, add_special_tokens=False)  # a template writes its own
    return Prompt(tokens, chat, replace(markup, hidden_markers=hidden))
