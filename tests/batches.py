"""Files for `launcher batch`, and what must be the same in any two runs' outputs."""

import json

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


def row(custom_id, url=COMPLETIONS, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def sampled_rows(count, max_tokens=4):
    """Chats and completions that sample, and have no seed."""
    for at in range(count):
        text = f"Topic {at % 7} is {'quite ' * 12}long. Question {at}"
        prompt = {"messages": [{"role": "user", "content": text}]} if at % 2 else {"prompt": text}
        yield row(f"row-{at}", CHAT if at % 2 else COMPLETIONS, max_tokens=max_tokens, **prompt)


def write(path, rows):
    with path.open("w") as file:
        file.writelines((one if isinstance(one, str) else json.dumps(one)) + "\n" for one in rows)
    return path


def lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def results(path):
    """By custom_id, each of which is there once. Only a reply's time and its cache hits may differ between runs."""
    found = {}
    for line in lines(path):
        if body := (line["response"] or {}).get("body"):
            body.pop("created", None)
            body.get("usage", {}).pop("prompt_tokens_details", None)
        assert found.setdefault(line["custom_id"] or line["id"], line) is line, line["custom_id"]
    return found


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
