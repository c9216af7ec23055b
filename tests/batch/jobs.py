"""Writing a job's input, and reading its output."""

import json

GREEDY = ("--temperature", 0, "--max-tokens", 6)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def replies(path):
    """The id and the text of each line of chat."""
    return [
        (line["custom_id"], line["error"] or line["response"]["body"]["choices"][0]["message"]["content"])
        for line in read_lines(path)
    ]


def chats(engine, prompts, tokens=6, opening=()):
    conversations = [[*opening, {"role": "user", "content": prompt}] for prompt in prompts]
    return [result["text"] for result in engine.chat(conversations, {"temperature": 0, "max_tokens": tokens})]


def model_flags(folder):
    return ["--model", str(folder), "--dtype", "float32", "--device", "cpu", "--max-total-tokens", "4096"]
