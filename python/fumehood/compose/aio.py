"""The calls of `fumehood.compose` for asyncio, which take a `fumehood.aio.Hood`.

`up` and `attach` can also be entered with `async with`. `load`, the values and the errors come from
`fumehood.compose`.
"""

from fumehood.compose.asynchronous.images import build
from fumehood.compose.asynchronous.project import Project, attach
from fumehood.compose.asynchronous.starting import up

__all__ = ["Project", "attach", "build", "up"]
