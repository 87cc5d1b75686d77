"""Every flag's variable."""

import os
import re

from cyclopts import App, ArgumentCollection, Token

# Kubernetes gives each pod RETOMA_PORT=tcp://10.0.0.1:7466 if there is a service named `retoma`.
_SERVICE_LINK = re.compile(r"tcp://\S+:[0-9]+")


def variable_for(flag: str) -> str:
    return "RETOMA_" + flag.removeprefix("--").upper().replace("-", "_")


def read_environment(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill the flags that were not given.

    Cyclopts's own reader also fills positional arguments and matches by prefix, so that
    RETOMA_BUILD_DATE would be taken for a part of --build.
    """
    for argument in arguments:
        flag = next((name for name in argument.names if name.startswith("--")), None)
        if flag is None or argument.tokens or argument.children:
            continue
        value = os.environ.get(variable := variable_for(flag), "")
        if not value or (flag.endswith("port") and _SERVICE_LINK.fullmatch(value)):
            continue
        repeatable = argument.token_count()[1]
        for index, part in enumerate(value.split(",") if repeatable else [value]):
            argument.append(Token(keyword=variable, value=part.strip(), index=index, source="env"))
