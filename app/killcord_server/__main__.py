"""The entry point of the `killcord` command."""

import sys


def main() -> None:
    try:
        from killcord_server import cli  # inside the guard, since importing takes a while

        cli.main()
    except* KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
