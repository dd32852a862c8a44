"""How each family of models writes its reasoning and its tool calls. A format is a row.

A row's texts serve three ends: to read an answer, to constrain one, and to write an earlier call
for a template that cannot. `$name`, `$id`, `$arguments`, `$key` and `$value` stand for the parts.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ReasoningFormat:
    opens: str
    closes: str
    # For a model that writes a message to each channel, and may reason again later:
    next_message: str = ""
    opens_answer: str = ""
    headers: str = ""  # a pattern for whatever else stands between the messages' texts


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, with strings as they are."""

    text: str
    json: str = ""  # if any other value is set apart from a string
    between: str = ""
    quote: str = ""  # if the whole is JSON with bare keys in order, and this around its strings


@dataclass(frozen=True)
class CallFormat:
    sign: str  # in what the chat template makes of a tool `probe`, and a call with a `key`
    opens: str
    call: str
    closes: str = ""  # without it, the calls last until the answer ends
    between: str | None = ""  # None if an answer holds one call at most
    around: tuple[str, str] = ("", "")
    pairs: Pairs | None = None  # without them, the arguments are a JSON object
    ids: str = ""  # how the template needs the ids of earlier calls
    ends: tuple[str, ...] = ()  # tokens after which the model awaits the results
    also_opens: str = ""
    needs_grammar: bool = False  # even for calls that are not strict
    opens_pattern: str = ""  # these two replace `opens` and `call`'s beginning when reading
    name_pattern: str = ""


REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        opens_answer="<|channel|>final<|message|>",
        headers=r"<\|end\|>|<\|start\|>assistant"
        r"|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>",
    ),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
)

JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_BAR = "\N{FULLWIDTH VERTICAL LINE}"


def _tagged(sign: str, call: str, gap: str = "\n") -> CallFormat:
    return CallFormat(sign, "<tool_call>", call, "</tool_call>", f"</tool_call>{gap}<tool_call>")


def _listed(sign: str, opens: str) -> CallFormat:
    return CallFormat(sign, opens, JSON_CALL, between=", ", around=("[", "]"))


def _glm(gap: str) -> CallFormat:
    row = _tagged(f"<tool_call>probe{gap}<arg_key>", f"$name{gap}$arguments", gap)
    pair = f"<arg_key>$key</arg_key>{gap}<arg_value>$value</arg_value>{gap}"
    return replace(row, pairs=Pairs(pair), ends=("<|observation|>",))


def _deepseek(sign: str, call: str, between: str) -> CallFormat:
    def tag(words: str) -> str:
        return f"<{_BAR}{words}{_BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")

    sign, call = (each.replace("$sep", tag("tool sep")) for each in (sign, call))
    call = tag("tool call begin") + call + tag("tool call end")
    return CallFormat(sign, tag("tool calls begin"), call, tag("tool calls end"), between)


def _dsml(section: str, gap: str = "") -> CallFormat:
    tag = f"{_BAR}DSML{_BAR}{gap}"
    text, json = (
        f'<{tag}parameter name="$key" string="{flag}">$value</{tag}parameter>\n'
        for flag in ("true", "false")
    )
    opens, call = f"<{tag}{section}>", f'<{tag}invoke name="$name">\n$arguments</{tag}invoke>\n'
    closes = f"</{tag}{section}>"
    return CallFormat(opens, opens, call, closes, around=("\n", ""), pairs=Pairs(text, json))


def _mistral(sign: str, call: str) -> CallFormat:
    return CallFormat(sign, "[TOOL_CALLS]", call, between="[TOOL_CALLS]", ids="{index:09}")


CALL_FORMATS = {
    "Qwen JSON": _tagged('<tool_call>\n{"name": "probe"', f"\n{JSON_CALL}\n"),
    "Qwen XML": replace(
        _tagged("<tool_call>\n<function=probe>", "\n<function=$name>\n$arguments</function>\n"),
        pairs=Pairs("<parameter=$key>\n$value\n</parameter>\n"),
    ),
    # Granite 3.1 is told to write the token, but spells the other. The 1B often omits the name.
    "Granite 3": replace(
        _listed("<|tool_call|> followed by a JSON list", "<|tool_call|>"),
        also_opens="<tool_call>",
        needs_grammar=True,
    ),
    "gpt-oss": CallFormat(
        "to=functions.probe<|channel|>",
        "<|channel|>commentary to=functions.",
        "$name <|constrain|>json<|message|>$arguments",
        between=None,
        ends=("<|call|>",),
        opens_pattern=r"(?:\A|<\|start\|>assistant|<\|channel\|>\w+) to=functions\.",
        name_pattern=r"(?P<name>[\w.-]++).*?<\|message\|>",
    ),
    "GLM-4.5": _glm("\n"),
    "GLM-4.7": _glm(""),
    "DeepSeek-V3": _deepseek(
        "function$sepprobe", "function$sep$name\n```json\n$arguments\n```", "\n"
    ),
    "DeepSeek-V3.1": _deepseek("probe$sep", "$name$sep$arguments", ""),
    "DeepSeek-V3.2": _dsml("function_calls"),
    "DeepSeek-V4": _dsml("tool_calls"),
    "DeepSeek-V4.1": _dsml("calls", gap=" "),
    "Kimi K2": CallFormat(
        "<|tool_call_argument_begin|>",
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$id"
        "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        ids="functions.{name}:{index}",
    ),
    "Gemma 4": CallFormat(
        "<|tool_call>call:probe{",
        "<|tool_call>",
        "call:$name{$arguments}",
        "<tool_call|>",
        "<tool_call|><|tool_call>",
        pairs=Pairs('$key:<|"|>$value<|"|>', "$key:$value", ",", quote='<|"|>'),
        ends=("<|tool_response>",),
    ),
    "Mistral v3": replace(_listed('[{"name": "probe"', "[TOOL_CALLS]"), ids="{index:09}"),
    "Mistral v11": _mistral("probe[CALL_ID]", "$name[CALL_ID]$id[ARGS]$arguments"),
    "Mistral v13": _mistral("[TOOL_CALLS]probe[ARGS]", "$name[ARGS]$arguments"),
}
