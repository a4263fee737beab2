"""Agents that are programs, for tiny models."""

import ssl

import httpx
from looping import starts_in_hex

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # without certificates, which take 30 ms to load for each client


def post(base_url, api_key, messages, headers=(), timeout=60, **more):
    headers = {"Authorization": f"Bearer {api_key}", **dict(headers)}
    body = {"model": "any", "messages": messages, **more}
    return httpx.post(f"{base_url}/chat/completions", json=body, headers=headers, timeout=timeout, verify=TLS)


def user(text):
    return {"role": "user", "content": text}


def rewriting(base_url, api_key, prompt):
    """Five replies on three branches: two turns, a sub-agent's two choices, and one after a summary."""

    def ask(messages, **more):
        choices = post(base_url, api_key, messages, max_tokens=4, **more).raise_for_status().json()["choices"]
        return [choice["message"] for choice in choices]

    (first,) = ask([user(prompt)])
    (second,) = ask([user(prompt), first, user("=?")])
    ideas = ask([{"role": "system", "content": "help"}, user(second["content"])], n=2)
    (last,) = ask([user(f"{prompt}, so far {ideas[1]['content']}")])
    return starts_in_hex([last["content"]])[0]
