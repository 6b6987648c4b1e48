"""Every page of the manual is found here, and its programs run; see `tests/support/pages.py`."""

import logging
import os
import pkgutil
import re
from unittest import mock

import jax
import pytest

import shardkeep as sk
from tests.support import buckets, pages, scripts, tiny_llama
from tests.support.jobs import Job
from tests.support.paths import ROOT

PAGES = sorted(
    str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
# These are for looking things up. Any other page is a guide, and opens with a program.
REFERENCE = {
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/architecture.md",
    "docs/checkpointer.md",
    "docs/computed.md",
    "docs/format.md",
    "docs/mappings.md",
    "docs/object-stores.md",
    "docs/performance.md",
    "docs/usage.md",
    "docs/versions.md",
}
# Its program is a suite of benchmarks, which tests/bench/test_runs.py runs.
TESTED_ELSEWHERE = {"docs/benchmarking.md"}


@pytest.fixture(scope="module")
def two_hosts():
    with Job(2, devices=4) as job:
        yield job


@pytest.fixture
def gcs_bucket(monkeypatch):
    with buckets.gcs_server() as endpoint:
        prefix = buckets.gcs_prefix(endpoint)
        for name, value in prefix.env.items():
            monkeypatch.setenv(name, value)
        yield prefix.url


@pytest.fixture
def logging_put_back(caplog):
    """Pytest restores a level that was set this way, whatever a page has set since."""
    caplog.set_level(logging.NOTSET, "shardkeep")


def run_on_a_host(rank, program, folder):
    os.chdir(folder)
    # The job has been formed already, on loopback.
    with mock.patch("jax.distributed.initialize"):
        pages.run(program.replacing("/dev/shm", folder / f"host{rank}"), check_output=rank == 0)


@pytest.mark.parametrize("page", sorted({*PAGES} - REFERENCE - TESTED_ELSEWHERE))
def test_a_guide_opens_with_a_program(page):
    opening, *_ = (ROOT / page).read_text().split("\n## ")
    assert "\n```python\n" in opening


@pytest.mark.processes
@pytest.mark.parametrize("page", sorted({*PAGES} - TESTED_ELSEWHERE))
@pytest.mark.usefixtures("logging_put_back")
def test_a_pages_programs_run_and_print_what_it_shows(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for program in pages.programs(page):
        if program.mentions("gs://my-bucket"):
            program = program.replacing("gs://my-bucket", request.getfixturevalue("gcs_bucket"))
        if program.mentions("hf://"):
            tiny_llama.publish(request.getfixturevalue("hub"))
        if program.mentions("http://127.0.0.1:8750"):
            service = request.getfixturevalue("service")
            service.start()
            program = program.replacing("http://127.0.0.1:8750", service.url)

        if program.mentions("jax.distributed.initialize("):
            request.getfixturevalue("two_hosts").run(run_on_a_host, program, tmp_path)
            continue
        program = program.replacing("/dev/shm", tmp_path / "host")
        if program.mentions(".install()"):
            scripts.run(f"from tests.support.pages import Block, Program, run\nrun({program!r})")
        else:
            # A page may set a mesh, which must not outlive it.
            with jax.set_mesh(None):
                pages.run(program)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nassert 1 == 2, 'a wrong claim'\n```\n", "a wrong claim"),
        ("```python\nprint('one two')\n```\n```text\ntwo ... one\n```\n", "does not match"),
        ("```console\n$ shardkeep show nothing\n```\n", "fails"),
        ("```console\n$ shardkeep --version\nsomething else\n```\n", "prints"),
    ],
)
def test_a_page_that_is_wrong_fails(tmp_path, text, complaint):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=complaint):
        pages.run(*pages.programs(tmp_path / "page.md"))


def test_no_program_asks_make_mesh_for_all_of_a_jobs_devices():
    """It refuses devices of several slices, and to JAX each GPU host is a slice."""
    for file in [*PAGES, *ROOT.glob("examples/*.py")]:
        assert not re.search(r"make_mesh\(.*device_count", (ROOT / file).read_text()), file


def test_links_in_the_manual_lead_somewhere():
    for page in (ROOT / name for name in PAGES):
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_the_api_reference_has_every_public_name():
    listed = re.findall(
        r"^::: shardkeep\.(\w+)",
        "".join(page.read_text() for page in ROOT.glob("docs/api/*.md")),
        re.MULTILINE,
    )
    modules = [module.name for module in pkgutil.iter_modules(sk.__path__)]
    assert {*sk.__all__, "open", *(name for name in modules if name[0] != "_")} <= {*listed}
