"""Show a conversation as it was read, and which of its tokens would train."""

from blockdraft.data.encoding import encode_logged
from blockdraft.sources.example import Conversation
from blockdraft.target.chat import Chat, Refused


def preview(conversation: Conversation, chat: Chat | None, max_length: int) -> str:
    parts = [f"== {conversation.where}"]
    if chat is None:
        parts += [f"-- {m['role']}\n{m['content']}" for m in conversation.messages]
        return "\n".join(parts)
    for example in conversation.examples():
        try:
            sample = encode_logged(example, chat, max_length, {chat.tokenizer.eos_token_id})
        except Refused as error:
            parts.append(f"-- skipped: {error}")
            continue
        prompt, answer = sample.prompt, sample.ids[sample.start :].tolist()
        parts += [f"-- context, {len(prompt)} tokens", chat.tokenizer.decode(prompt)]
        if answer:
            parts.append(f"-- trains with --answers keep, {len(answer)} tokens")
            parts.append(chat.tokenizer.decode(answer))
        else:
            parts.append("-- the target's own answer trains")
    return "\n".join(parts)
