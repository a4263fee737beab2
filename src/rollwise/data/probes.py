"""Stand-in messages. Where they land in the rendered text shows how a chat template lays out a conversation."""

from rollwise.data.problem import Message
from rollwise.data.toolcalls import Call, as_message

QUESTION = "rollwise-user-probe"
ANSWER = "rollwise-answer-probe"
REASONING = "rollwise-reasoning-probe"
INSTRUCTION = "rollwise-system-probe"
ARGUMENT = "rollwise-call-probe"
RESULT = "rollwise-result-probe"

CALL = Call("rollwise_tool", {"probe": ARGUMENT})
_PARAMETERS = {"type": "object", "properties": {"probe": {"type": "string", "description": "."}}}
TOOL = {"type": "function", "function": {"name": CALL.name, "description": ".", "parameters": _PARAMETERS}}

INSTRUCTING: Message = {"role": "system", "content": INSTRUCTION}
ASKING: Message = {"role": "user", "content": QUESTION}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
REASONED: Message = ANSWERING | {"reasoning_content": REASONING, "thinking": REASONING}
CALLING: Message = as_message([CALL])
