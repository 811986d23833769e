"""The commands of docs/admin/install.md, as they stand on the page."""

import re
from dataclasses import dataclass

from machines import ADMIN, SOURCE, expect


@dataclass(frozen=True)
class Block:
    section: str
    host: str
    user: str
    script: str


def read_blocks():
    for section in re.split(r"^## ", (SOURCE / "docs/admin/install.md").read_text(), flags=re.MULTILINE)[1:]:
        for script in re.findall(r"^```sh\n(# On .*?)^```$", section, flags=re.MULTILINE | re.DOTALL):
            host, user = re.match(r"# On (\S+?)(?:, as (\w+))?\n", script).groups()
            yield Block(section.splitlines()[0], host, user or ADMIN, script)


BLOCKS = list(read_blocks())
followed = set()


def follow(section, machines, without_package=False):
    """Runs the section's blocks, each on its host and as its user, and returns what they print."""
    blocks = [block for block in BLOCKS if block.section == section]
    expect(blocks, f"the guide has no commands under {section!r}")
    printed = []
    for block in blocks:
        script = re.sub(r"sudo apt-get .*\n", "", block.script) if without_package else block.script
        printed.append(machines[block.host].run(script, block.user))
        followed.add(block)
    return "\n".join(printed)


def sections_not_followed():
    return sorted({block.section for block in BLOCKS if block not in followed})
