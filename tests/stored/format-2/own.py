def reward(completions, **_):
    return [float(text[:1].isdigit()) for text in completions]
