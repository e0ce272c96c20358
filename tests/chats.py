"""Chats of the shapes that people train on. Each text is a word of its own, so that a test can look for it."""

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_box",
            "description": "Where a box is.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": key} for key in ("box", "shelf")},
                "required": ["box"],
            },
        },
    }
]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(text=None, **arguments):
    function = {"name": "find_box", "arguments": arguments}
    return assistant(text, tool_calls=[{"id": "a" * 9, "type": "function", "function": function}])


def result(text):
    return {"role": "tool", "name": "find_box", "tool_call_id": "a" * 9, "content": text}


def in_parts(messages):
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]} if each.get("content") else each
        for each in messages
    ]


CHATS = {
    "one exchange": {"messages": [user("ASK1"), assistant("SAY1")]},
    "a system prompt": {"messages": [system("RULE"), user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2")]},
    "a greeting": {"messages": [assistant("SAY1"), user("ASK1"), assistant("SAY2")]},
    "parts": {"messages": in_parts([user("ASK1"), assistant("SAY1")])},
    "a call": {"messages": [user("ASK1"), call(box="BOX1"), result("FOUND"), assistant("SAY1")], "tools": TOOLS},
    "words beside a call": {
        "messages": [user("ASK1"), call("SAY1", box="BOX1"), result("FOUND"), assistant("SAY2")],
        "tools": TOOLS,
    },
    "reasoning in several turns": {
        "messages": [
            user("ASK1"),
            assistant("SAY1", reasoning_content="MUSE1"),
            user("ASK2"),
            assistant("SAY2", reasoning_content="MUSE2"),
        ]
    },
    "reasoning in the content": {"messages": [user("ASK1"), assistant("<think>\nMUSE1\n</think>\n\nSAY1")]},
}
