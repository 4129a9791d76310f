"""The `cellhost` command, which becomes the binary that the package holds."""

import os
import sys

from ._errors import StartError
from ._host import find_binary


def main() -> None:
    try:
        binary = find_binary()
    except StartError as error:
        sys.exit(str(error))
    os.execv(binary, [binary, *sys.argv[1:]])


if __name__ == "__main__":
    main()
