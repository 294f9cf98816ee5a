"""Every declaration in the released crates' documentation is in today's. check-api.sh runs it."""

import html
import re
import sys
from pathlib import Path

from scripts.lib.processes import require

DECLARATION = re.compile(
    r'<(?:h[34]) class="code-header">(.*?)</h[34]>'
    r'|<span id="structfield[^>]*>.*?<code>(.*?)</code>'
    r'|<pre class="rust item-decl"><code>(.*?)</code></pre>',
    re.DOTALL,
)


def is_definition(page: Path, crate: str) -> bool:
    return f"/src/{crate}/" in page.read_text()


def defining_page(page: Path) -> Path:
    """Rustdoc spells a re-exported item's signatures differently, so read them where it is defined."""
    if is_definition(page, page.parent.name):
        return page
    crates = page.parents[1].glob("paceline_*")
    [definition] = [copy for crate in crates for copy in crate.rglob(page.name) if is_definition(copy, crate.name)]
    return definition


def declarations(folder: Path) -> set[str]:
    found = set()
    for page in folder.glob("paceline_*/*.*.html"):
        # What follows are the traits that other crates implement for every type.
        text = defining_page(page).read_text().split('id="blanket-implementations"')[0]
        for groups in DECLARATION.findall(text):
            code = " ".join(html.unescape(re.sub(r"<[^>]*>", "", "".join(groups))).split())
            # Only a type that callers can build or match whole is fixed with all its members.
            is_open = "#[non_exhaustive]" in code or "private fields" in code or "pub trait" in code
            found.add(f"{page.parent.name}/{page.stem}: {code.split('{')[0] if is_open else code}")
    return found


def main() -> None:
    then, now = (declarations(Path(folder)) for folder in sys.argv[1:])
    require(len(then) > 500, f"the release has {len(then)} public declarations")
    require(then <= now, "\n     ".join(["all of them are unchanged", *sorted(then - now)]))


if __name__ == "__main__":
    main()
