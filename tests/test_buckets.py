import numpy as np

import shardkeep as sk


def test_smoke(s3, tmp_path):
    tree = {"a": np.random.default_rng(0).random(4 << 20), "b": 1}
    sk.save(s3 / "a", tree, storage_options=s3.options)
    sk.save(s3 / "a", tree, storage_options=s3.options, overwrite=True)
    r = sk.save(s3 / "b", tree, storage_options=s3.options, base=s3 / "a")
    assert r.written_bytes < 1e5
    assert np.array_equal(sk.load(s3 / "b", storage_options=s3.options)["a"], tree["a"])
    assert len(s3.names()) == 6 and not s3.unfinished_uploads()
    assert np.array_equal(sk.load(s3.download("a", tmp_path))["a"], tree["a"])
    assert sk.load(s3.upload(tmp_path, "c"), storage_options=s3.options)["b"] == 1
