//! Opens the golden checkpoints without Python, so that `make test-arm` can do it under emulation.
//! Their hashes are of the values, and were computed on x86-64.
#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};

use shardkeep::{Array, Checkpoint, Compression, LoadOptions, SaveOptions, Tree, load, save};

const NATIVE: [&str; 4] = ["v1/0", "v2/0", "v2/1", "v2/2"];

fn golden(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/golden").join(name)
}

/// As text, in which a NaN equals itself. One process saves the values of several as a list.
fn contents(tree: &Tree<Array>) -> String {
    format!("{:?}", tree.map(&mut |array| array.bytes().unwrap().to_vec()))
        .replace("PerProcess", "List")
}

#[test]
fn every_golden_tile_decodes_to_the_values_that_were_hashed() {
    for name in NATIVE {
        let checkpoint = Checkpoint::open(golden(name)).unwrap();
        assert!(!checkpoint.leaves().is_empty(), "{name}");
        checkpoint.verify().unwrap();
    }
}

#[test]
fn golden_values_survive_each_compression() {
    for name in NATIVE {
        let tree = load(golden(name), &LoadOptions::default()).unwrap();
        for compression in [Compression::Auto, Compression::Float] {
            let folder = tempfile::tempdir().unwrap();
            let mut options = SaveOptions::default();
            options.compression = compression;
            save(folder.path(), &tree, &options).unwrap();
            let again = load(folder.path(), &LoadOptions::default()).unwrap();
            assert!(contents(&again) == contents(&tree), "{name} with {compression:?}");
        }
    }
}

#[test]
fn the_steps_of_old_orbax_releases_have_their_values() {
    let roots = (0..1024u16).flat_map(|i| f32::from(i).sqrt().to_le_bytes()).collect::<Vec<_>>();
    for release in ["0.4.8", "0.6.4", "0.11.5"] {
        let tree = load(golden(&format!("orbax/{release}/run/7/default")), &Default::default());
        let tree = tree.unwrap();
        let weights = tree.get("params").and_then(|params| params.get("w")?.as_array()?.bytes());
        assert!(weights == Some(&roots[..]), "{release}");
    }
}
