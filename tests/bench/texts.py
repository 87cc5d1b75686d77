"""The texts of workloads G and H. They are random, so that compression flatters nobody."""

import os

TURNS = 40
REPLY = 4096
DOCUMENT = 1024 * 1024


def text(size):
    return os.urandom(size // 2).hex()


def reply_to(conversation):
    """Return a reply that begins with the size of the conversation, which the caller checks."""
    return f"{sum(map(len, conversation)):08}{text(REPLY - 8)}"


def count_right(conversation):
    return sum(int(reply[:8]) == turn * REPLY for turn, reply in enumerate(conversation))
