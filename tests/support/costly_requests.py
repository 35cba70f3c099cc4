"""Seeded requests that cost the server much outside the model, and the model itself little."""

import json

from support.serving import CHAT, COMPLETIONS

MIB = 2**20
_ATOMS = [
    "a",
    "[a-z]",
    r"\S",
    r"\s",
    r"\w",
    r"\pL",
    ".",
    r"[^\x00-\x7f]",
    r"\d",
    "é",
    "(?i:ß)",
    "ab ",
    "[ab]",
]
_FILLINGS = ["word ", "a", " ", "<", "<|im_end|>", "你好", "🦙", "\n", "7", "\\", '"', "{[", "x y\t"]


def amount(chance, most):
    """As often small as large."""
    return round(most ** chance.random())


def text(chance, size):
    filling = "".join(chance.choices(_FILLINGS, k=chance.choice([1, 1, 3])))
    return filling * max(1, size // len(json.dumps(filling, ensure_ascii=False).encode()[1:-1]))


def pattern(chance, depth=0):
    match chance.randrange(7 if depth < 4 else 1):
        case 0:
            return chance.choice(_ATOMS)
        case 1:
            return "".join(pattern(chance, depth + 1) for _ in range(chance.randint(2, 4)))
        case 2:
            return f"({pattern(chance, depth + 1)}|{pattern(chance, depth + 1)})"
        case 3:
            return f"({pattern(chance, depth + 1)}){chance.choice('*+?')}"
        case 4:
            return f"({pattern(chance, depth + 1)}){{{chance.choice(['', '1,'])}{amount(chance, 200_000)}}}"
        case 5:
            return f"[ab]*a[ab]{{{amount(chance, 300)}}}"
    part = pattern(chance, depth + 1)
    return part * amount(chance, max(1, 250_000 // 4**depth // len(part)))


def schema(chance, depth=0):
    def inner():
        return schema(chance, depth + 1)

    def copies(most):
        part = inner()
        return [part] * amount(chance, max(1, min(most, 200_000 // 4**depth // (len(json.dumps(part)) + 12))))

    match chance.randrange(0 if depth else 4, 10 if depth < 3 else 5):
        case 0:
            return {"const": text(chance, amount(chance, 12_000))}
        case 1:
            return {"type": "string", "minLength": (least := amount(chance, 10**6)), "maxLength": 2 * least}
        case 2:
            return {
                "type": "number",
                "multipleOf": amount(chance, 10**6) / 100,
                "maximum": amount(chance, 10**15),
            }
        case 3:
            return {"enum": [f"value {at}" for at in range(amount(chance, 10_000))]}
        case 4:
            return {"type": "string", "pattern": pattern(chance, depth)}
        case 5:
            return {"type": "array", "items": inner(), "minItems": amount(chance, 10**5)}
        case 6 | 7:
            properties = {f"p{at}": part for at, part in enumerate(copies(6000))}
            return {
                "type": "object",
                "properties": properties,
                "required": chance.choice([[], [*properties]]),
            }
        case 8:
            return {"allOf": [{"anyOf": [part, inner()]} for part in copies(30)]}
    links = {
        f"d{at}": {"type": "array", "prefixItems": [{"$ref": f"#/$defs/d{at + 1}"}] * 2, "minItems": 2}
        for at in range(1 if depth else amount(chance, 1500))
    }
    return inner() if depth else {"$ref": "#/$defs/d0", "$defs": links | {f"d{len(links)}": inner()}}


def _chat(**fields):
    return {"messages": [{"role": "user", "content": "Answer."}], "max_tokens": 5} | fields


def with_a_schema(chance, leaves):
    return CHAT, _chat(
        json_schema=schema(chance), n=chance.choice([1, 1, 1, 15]), max_tokens=600 if leaves else 5
    )


def with_a_pattern(chance, leaves):
    options = {"n": chance.choice([1, 1, 15]), "max_tokens": 600 if leaves else 5}
    return COMPLETIONS, {"prompt": "Say", "guided_regex": pattern(chance)} | options


def with_tools(chance, leaves):
    parameters = {"type": "object", "properties": {"a": schema(chance, 1)}}
    size = len(json.dumps(parameters))
    tools = [
        {"name": f"tool_{at}", "input_schema": parameters, "strict": chance.random() < 0.2}
        for at in range(amount(chance, max(1, min(512, 15 * MIB // (size + 99)))))
    ]
    is_long = size * len(tools) > 600  # so that the model would be at its prompt for seconds
    path = "/v1/messages/count_tokens" if is_long and not leaves else "/v1/messages"
    return path, _chat(tools=tools, tool_choice={"type": "any"})


def with_messages(chance, leaves):
    count = amount(chance, 10_000)
    content = text(chance, amount(chance, 15 * MIB // count - 100))
    messages = [{"role": ["user", "assistant"][at % 2], "content": content} for at in range(count)]
    paths = ["/apply-template", "/v1/messages/count_tokens", *([CHAT, "/v1/responses"] if leaves else [])]
    return chance.choice(paths), _chat(messages=messages)


def with_choices(chance, leaves):
    n = amount(chance, 128)
    options = {
        "n": n,
        "max_tokens": 500 if leaves else max(1, 64 // n),
        "logprobs": True,
        "top_logprobs": 20,
        "stop": [letter * 1000 + str(at) for at, letter in enumerate(chance.choices("a e", k=64))],
        "logit_bias": dict.fromkeys(map(str, range(amount(chance, 32_768))), 1),
        "top_k": chance.choice([0, 40, 40_000]),
        "top_p": 0.999,
        "min_p": 0,
        "ignore_eos": True,
    }
    return CHAT, _chat(**options)


def with_token_lists(chance, leaves):
    count = amount(chance, 2 * MIB)
    match chance.randrange(4):
        case 0:
            return "/detokenize", {"tokens": [chance.randrange(49_000)] * count}
        case 1:
            return COMPLETIONS, {
                "prompt": chance.choice([[[]] * 2, [{}] * 2, [""] * 2, [0.5], [1e308], [[[]]]])
                * (count - 99 * (count > 99)),
                "max_tokens": 1,
            }
        case 2:
            return COMPLETIONS, {"prompt": [[7, 8]] * amount(chance, 2048 if leaves else 30), "max_tokens": 1}
    return COMPLETIONS, {
        "prompt": [chance.randrange(49_000)] * (count + 8192 * (not leaves)),
        "max_tokens": 1,
    }


def to_tokenize(chance, leaves):
    options = {"with_pieces": chance.random() < 0.5, "parse_special": chance.random() < 0.5}
    return "/tokenize", {"content": text(chance, amount(chance, 16 * MIB - 100))} | options


KINDS = [
    with_a_schema,
    with_a_pattern,
    with_tools,
    with_messages,
    with_choices,
    with_token_lists,
    to_tokenize,
]


def costly_request(chance, leaves):
    """Its path and its body. One whose client `leaves` may ask much of the model too."""
    path, body = chance.choice(KINDS)(chance, leaves)
    if path == "/v1/responses":
        body["input"] = body.pop("messages")
    return path, json.dumps(body | {"stream": chance.random() < 0.5}, ensure_ascii=False).encode()
