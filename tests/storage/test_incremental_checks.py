"""Incremental saves in a bucket check what they share, a part at a time."""

import pytest

import shardkeep as sk
from tests.support import buckets
from tests.support.oracle import assert_same, flip, largest_pack, noise, scatter, weights
from tests.support.proxy import Proxy

pytestmark = pytest.mark.engine


TREE = [noise((16_384,), seed=i) for i in range(72)]
NBYTES = sum(leaf.nbytes for leaf in TREE)


@pytest.fixture
def s3(s3_endpoint):
    return buckets.S3Prefix.fresh(s3_endpoint)


def test_the_tenth_save_after_damage_in_a_bucket_is_whole(s3, tmp_path):
    s3.save("0", TREE, compression="none")
    s3.download("0", tmp_path)
    pack = largest_pack(tmp_path)
    flip(pack, NBYTES - 1)
    s3.upload(pack, f"0/{pack.name}")
    for step in range(1, 11):
        s3.save(str(step), TREE, base=s3 / str(step - 1))
    assert_same(s3.load("10"), TREE)
    with pytest.raises(sk.CorruptError):
        s3.load("0")


def test_a_save_reads_back_a_ninth_of_what_its_process_has_loaded(s3, tmp_path):
    sk.save(tmp_path, TREE, compression="none")
    for name in ("loaded", "unknown"):
        for file in tmp_path.iterdir():
            s3.upload(file, f"{name}/{file.name}")
    fetched = []

    def count(proxy, request):
        reply = proxy.forward(request)
        if request.method == "GET" and request.path.endswith(".pack"):
            fetched.append(len(reply.body))
        return reply

    with Proxy(s3.endpoint) as proxy:
        proxy.rule, watched = count, s3.behind(proxy)

        def share_read(name, base):
            fetched.clear()
            watched.save(name, TREE, base=watched / base)
            return sum(fetched) / NBYTES

        watched.load("loaded")
        assert 0.1 < share_read("a", base="loaded") < 0.16
        assert 0.1 < share_read("b", base="a") < 0.16
        assert 1 <= share_read("c", base="unknown") < 1.05


def test_a_bucket_takes_patches_and_is_not_read_for_dense_changes(s3):
    before = [weights((65_536,), seed=i) for i in range(12)]
    after = [scatter(array, 0.01) for array in before]
    full, fetched = s3.save("0", before), []

    def count(proxy, request):
        reply = proxy.forward(request)
        if request.method == "GET" and request.path.endswith(".pack"):
            fetched.append(len(reply.body))
        return reply

    with Proxy(s3.endpoint) as proxy:
        proxy.rule, watched = count, s3.behind(proxy)
        watched.save("base", before)
        watched.save("dense", [-array for array in before], base=watched / "base")
        # Opening a pack fetches its first bytes, which are less than a tile.
        assert sum(fetched) < before[0].nbytes / 2
        fetched.clear()
        assert s3.save("1", after, base=s3 / "0").written_bytes < 0.03 * full.written_bytes
        assert_same(watched.load("1"), after)
        # The patches of one read are fetched together.
        assert len(fetched) < len(after)
