"""Lays the site out as the repository is, so that the same relative links work in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
_LINK = re.compile(r"\]\(([^)#\s]+)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Moves the manual to `docs/`, and adds the README and every file that a page links to."""
    manual = [file for file in files if file.src_dir == config.docs_dir]
    for file in manual:
        files.remove(file)
    pages = [ROOT / "docs" / file.src_uri for file in manual if file.is_documentation_page()]
    pages += ROOT.glob("*.md")
    linked = [
        (page.parent / target).resolve()
        for page in pages
        for target in _LINK.findall(page.read_text(encoding="utf-8"))
    ]
    # A link to anything else is left for MkDocs to report.
    for path in {*pages, *linked, ROOT / "docs/site/style.css"}:
        if path.is_file() and path.is_relative_to(ROOT):
            files.append(_site_file(path, config))
    return files


def _site_file(path: Path, config: MkDocsConfig) -> File:
    name = path.relative_to(ROOT).as_posix()
    # A browser shows a text file, whereas it would download a program.
    is_source = path.suffix not in (".md", ".png", ".svg", ".css")
    target = f"{name}.txt" if is_source else None
    file = File(name, str(ROOT), config.site_dir, config.use_directory_urls, dest_uri=target)
    if is_source:
        # MkDocs would leave out those in hidden folders, and not count the link as broken.
        file.inclusion = InclusionLevel.INCLUDED
    return file
