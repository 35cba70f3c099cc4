"""The 29 chats of an agent at work. Its own turns are scripted, so every server gets the same history."""

from functools import partial

from killcord_load.client.values import ChatMessage
from killcord_load.text.writer import SHORT_PROMPT_TOKENS, Writer

SYSTEM_TOKENS = 1400

_OPENING_TURNS = 3
_LATER_TURNS = 11
_EDITS = 3
_SUB_AGENT_TURNS = (3, 3, 2)
_TITLES = 3
_DEEPEST_RETRY = 3
# The seed deals these out among the user messages, so that every seed needs the same work.
_MESSAGE_TOKENS = (60, 100, 150, 210, 330) * 5
_ANSWER_TOKENS = 32
_TITLE_SYSTEM_TOKENS = 30
_EXCERPT_TOKENS = 80

Chat = list[ChatMessage]


def agent_script(writer: Writer) -> list[Chat]:
    agent = _Agent(writer)
    moves = [agent.turn] * _LATER_TURNS + [agent.edit] * _EDITS + [agent.regenerate]
    moves += [agent.title] * _TITLES
    # Sub-agents work in the background, so their requests fall between those of the others.
    for sub_agent, turns in enumerate(_SUB_AGENT_TURNS):
        moves += [partial(agent.delegate, sub_agent)] * turns
    writer.rng.shuffle(moves)
    for move in [agent.turn] * _OPENING_TURNS + moves:
        move()
    return agent.sent


def next_turn(chat: Chat, writer: Writer, message_tokens: int = SHORT_PROMPT_TOKENS) -> Chat:
    return [*_answered(chat, writer), ChatMessage("user", writer.question(message_tokens))]


def _answered(chat: Chat, writer: Writer) -> Chat:
    return [*chat, ChatMessage("assistant", writer.prose(_ANSWER_TOKENS))]


class _Agent:
    def __init__(self, writer: Writer) -> None:
        self.sent: list[Chat] = []
        self._writer = writer
        self._start = [ChatMessage("system", writer.prose(SYSTEM_TOKENS))]
        self._title_system = ChatMessage("system", writer.prose(_TITLE_SYSTEM_TOKENS))
        self._turns: list[Chat] = []  # of the main conversation, on its current branch
        self._message_tokens = writer.rng.sample(_MESSAGE_TOKENS, len(_MESSAGE_TOKENS))
        self._sub_agents = [self._start] * len(_SUB_AGENT_TURNS)

    def turn(self) -> None:
        self._turns.append(self._send_after(self._turns[-1] if self._turns else self._start))

    def edit(self) -> None:
        self._rewind()
        self._turns[-1] = self._send(self._turns[-1][:-1])

    def regenerate(self) -> None:
        self._rewind()
        self.sent.append(self._turns[-1])

    def delegate(self, sub_agent: int) -> None:
        self._sub_agents[sub_agent] = self._send_after(self._sub_agents[sub_agent])

    def title(self) -> None:
        request = self._writer.prose(_EXCERPT_TOKENS) + "\n\nGive this a short title."
        self.sent.append([self._title_system, ChatMessage("user", request)])

    def _rewind(self) -> None:
        depth = self._writer.rng.randint(1, _DEEPEST_RETRY)
        del self._turns[max(1, len(self._turns) - depth) :]

    def _send_after(self, chat: Chat) -> Chat:
        if chat[-1].role == "user":
            chat = _answered(chat, self._writer)
        return self._send(chat)

    def _send(self, history: Chat) -> Chat:
        self.sent.append([*history, ChatMessage("user", self._writer.question(self._message_tokens.pop()))])
        return self.sent[-1]
